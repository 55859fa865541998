"""What draftgate offers to programs, as JSON in which an addition is always a new key."""

import dataclasses
import enum
import inspect

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2
from typer.main import get_command

import draftgate
from draftgate.admission.settings import Settings
from draftgate.cli import app
from draftgate.model.stored import open_checkpoint
from draftgate.verify.rules import RULES
from draftgate_build.cli import app as build_app
from draftgate_build.options import RECIPES
from draftgate_load.cli import app as load_app

PROGRAMS = {"draftgate": app, "draftgate-build": build_app, "draftgate-load": load_app}
MODELS = ("ensemble", "preprocess", "speculator")
FAMILIES = ("llama", "qwen2", "qwen3")


def commands():
    found = {}
    pending = [(name, get_command(program)) for name, program in PROGRAMS.items()]
    for name, command in pending:
        children = getattr(command, "commands", {})
        pending += [(f"{name} {word}", child) for word, child in children.items()]
        found[name] = {}
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            positional = each in arguments
            spellings = [f"argument {arguments.index(each)}"] if positional else each.opts
            found[name] |= dict.fromkeys([*spellings, *each.secondary_opts], _flag(each))
    return found


def _flag(parameter):
    choices = _choices(parameter)
    default = parameter.default
    plain = default is None or isinstance(default, str | int | float)
    return {
        **({} if parameter.required else {"default": default if plain else str(default)}),
        **({"switch": True} if getattr(parameter, "is_flag", False) else {"value": True}),
        **({"repeats": True} if parameter.multiple or parameter.nargs == -1 else {}),
        **({"choices": dict.fromkeys(choices, True)} if choices else {}),
    }


def _choices(parameter):
    if "|" in (parameter.metavar or ""):
        return parameter.metavar.split("|")
    if hasattr(parameter, "type"):  # a typer that is built on click
        return getattr(parameter.type, "choices", ())
    kind = parameter.type_descriptor.annotation
    return [each.value for each in kind] if isinstance(kind, enum.EnumType) else ()


def recipes():
    return RECIPES


def python():
    found = {}
    for name in draftgate.__all__:
        public = getattr(draftgate, name)
        found[name] = {}
        if dataclasses.is_dataclass(public):
            found[f"{name} fields"] = {each.name: True for each in dataclasses.fields(public)}
        for attribute, method in inspect.getmembers(public, inspect.isfunction):
            if attribute in ("__init__", "__enter__", "__exit__") or attribute[0] != "_":
                found[f"{name}.{attribute}"] = _arguments(method)
    return found


def _arguments(function):
    found = {}
    for position, each in enumerate(list(inspect.signature(function).parameters.values())[1:]):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            found[each.kind.description] = {"default": None}
        elif not each.name.startswith("_"):
            found[each.name] = {
                **({} if each.kind is each.KEYWORD_ONLY else {"position": position}),
                **({} if each.kind is each.POSITIONAL_ONLY else {"keyword": True}),
                **({} if each.default is each.empty else {"default": _spelt(each.default)}),
            }
    return found


def _spelt(default):
    return default.__name__ if inspect.isfunction(default) else repr(default)


def read_config(repository, model):
    text = (repository / model / "config.pbtxt").read_text()
    return text_format.Parse(text, model_config_pb2.ModelConfig())


def tensors(repository):
    def described(tensor):
        kind = f"{model_config_pb2.DataType.Name(tensor.data_type)} {list(tensor.dims)}"
        return kind + " optional" * getattr(tensor, "optional", False)

    configs = {model: read_config(repository, model) for model in MODELS}
    return {
        f"{model} {side}": {each.name: described(each) for each in getattr(config, side)}
        for model, config in configs.items()
        for side in ("input", "output")
    }


def _schemas():
    return {"any verifier": Settings, **RULES}


def parameters():
    """Their defaults."""
    return {name: schema().model_dump(mode="json") for name, schema in _schemas().items()}


def edges():
    """For each parameter, its named values or the ends of its range."""

    def of(field):
        field = field.get("anyOf", [field])[0]
        return field.get("enum") or [field[end] for end in ("minimum", "maximum") if end in field]

    return {
        name: {key: of(field) for key, field in schema.model_json_schema()["properties"].items()}
        for name, schema in _schemas().items()
    }


def admits(verifier, parameter, value):
    """Raises if not."""
    _schemas()[verifier].parse({parameter: value})


def fingerprints(release):
    """Heads, labels, engines and results all find their models by these."""
    names = {shape: shape for shape in ("toy-draft", "toy-target", "qwen3-0.6b")}
    names |= {family: str(release / "checkpoints" / family) for family in FAMILIES}
    return {key: open_checkpoint(name).fingerprint for key, name in names.items()}
