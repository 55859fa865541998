"""Between text and tokens: chat rendering, detokenizing, and phrases in a stream."""
