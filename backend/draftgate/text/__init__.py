"""Converts between text and tokens: chat templates, detokenizing, tool-call parsing and grammars."""
