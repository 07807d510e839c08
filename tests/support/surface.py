"""Forebay's public names, as lists of facts. A compatible release adds facts and loses none."""

import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2
from grpc_tools import protoc

import forebay as fb
from support.cluster import ROOT, Server, run
from support.operations import get, http_address

PROTOCOLS = ("__bool__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def _members() -> Iterator[tuple[str, Any]]:
    """Everything in `__all__`, and the public members that its classes add to Python's own."""
    for name in fb.__all__:
        yield name, (value := getattr(fb, name))
        if inspect.isclass(value):
            ours = [base for base in value.__mro__ if base.__module__.startswith("forebay")]
            for member in {member for base in ours for member in vars(base)}:
                if not member.startswith("_") or member in PROTOCOLS:
                    yield f"{name}.{member}", getattr(value, member)


def _parameters(name: str, value: Any) -> list[inspect.Parameter]:
    # Users get a Pipeline from a source, and Python passes the arguments of its protocols.
    if not callable(value) or name in ("Pipeline", "Batch") or name.endswith("__"):
        return []
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # an exception that takes what `Exception` takes
        return []
    return [parameter for parameter in parameters if parameter.name != "self"]


def python() -> set[str]:
    facts = set()
    for name, value in _members():
        facts.add(f"{name} is {'callable' if callable(value) else 'a value'}")
        if inspect.isclass(value):
            bases = [base.__name__ for base in value.__mro__[1:-1]]
            facts |= {f"{name} derives from {base}" for base in bases if base[0] != "_"}
        for position, parameter in enumerate(_parameters(name, value)):
            kind, takes = parameter.kind, f"{name} takes {parameter.name}"
            if kind == parameter.VAR_POSITIONAL:
                facts.add(f"{name} takes any number of arguments")
            if kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                facts.add(f"{takes} at position {position}")
            if kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                facts.add(f"{takes} by keyword")
            if parameter.default is not parameter.empty:
                facts.add(f"{takes} with the default {parameter.default!r}")
    with fb.Loader(fb.from_arrays({"id": np.arange(4)}).batch(2), service="") as loader:
        list(loader)
        facts |= {f"Loader.stats() has {key}" for key in loader.stats()}
    return facts


def required_arguments() -> dict[str, list[str]]:
    """What each call has to be given. Unlike the facts, these may only become fewer."""
    return {
        name: [
            parameter.name
            for parameter in _parameters(name, value)
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        for name, value in _members()
        if callable(value)
    }


def commands(*command: str) -> set[str]:
    """What `-h` shows of a command and of those below it."""
    text = run(*command, "-h", env=os.environ | {"COLUMNS": "1000", "NO_COLOR": "1"}).stdout
    name = " ".join(["forebay", *command])
    facts = {name}
    listed = re.search(r"^Commands:\n((?:  .*\n)+)", text, re.MULTILINE)
    for child in re.findall(r"^  (\S+)", listed[1] if listed else "", re.MULTILINE):
        if child != "help":
            facts |= commands(*command, child)
    position = 0
    for entry in re.split(r"\n(?= {2,6}[-<\[])", text)[1:]:
        if flag := re.match(r" +(?:(-\w), )?(--[\w-]+)( ?\[?=?<)?", entry):
            subject = f"{name} {flag[2]}"
            facts.add(f"{subject} takes {'a' if flag[3] else 'no'} value")
            if flag[1]:
                facts.add(f"{subject} is also {flag[1]}")
            if flag[3] and "[" in flag[3]:
                facts.add(f"{subject} may go without its value")
        else:
            position += 1
            facts.add(subject := f"{name} argument {position}")
            if entry.lstrip().startswith("["):
                facts.add(f"{subject} is optional")
            if entry.split()[0].endswith("..."):
                facts.add(f"{subject} may be repeated")
        facts |= {f"{subject} reads {found}" for found in re.findall(r"\[env: (\w+)", entry)}
        # A default of several words is a description, which may be reworded.
        for default in re.findall(r"\[default: (\S+)\]", entry):
            facts.add(f"{subject} has the default {default}")
        for values in re.findall(r"\[possible values: (.*?)\]", entry):
            facts |= {f"{subject} accepts {value}" for value in values.split(", ")}
    return facts


def metrics(server: Server) -> set[str]:
    """A server's metrics as they are now. Most have series only while a job is being read."""
    text, facts = get(http_address(server), "/metrics")[1], set()
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)", text, re.MULTILINE):
        facts.add(f"{name} is a {kind}")
    for name, labels in re.findall(r"^(\w+)(\{.*\})? ", text, re.MULTILINE):
        facts.add(f"{name} has a series")
        for label, value in re.findall(r'(\w+)="([^"]*)"', labels):
            facts.add(f"{name} has the label {label}")
            # The other labels' values depend on the run.
            if label == "state" or name == "forebay_bottleneck":
                facts.add(f"{name} has {label}={value}")
    return facts


def protocol(scratch: Path) -> set[str]:
    """The RPCs, messages and enums of `proto/`, as Google's protoc reads them."""
    files = [str(path) for path in (ROOT / "proto").rglob("*.proto")]
    assert protoc.main(["protoc", f"-I{ROOT / 'proto'}", f"-o{scratch / 'api.binpb'}", *files]) == 0
    facts = set()
    for file in descriptor_pb2.FileDescriptorSet.FromString(
        (scratch / "api.binpb").read_bytes()
    ).file:
        for service in file.service:
            for rpc in service.method:
                request = "stream " * rpc.client_streaming + rpc.input_type
                response = "stream " * rpc.server_streaming + rpc.output_type
                facts.add(f"rpc {file.package}.{service.name}/{rpc.name}({request}) {response}")
        facts.update(_types(file.package, file.message_type, file.enum_type))
    return facts


def _types(scope: str, messages: Any, enums: Any) -> Iterator[str]:
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        yield (name := f"{scope}.{message.name}")
        for field in message.field:
            kind = field.type_name or field.Type.Name(field.type).removeprefix("TYPE_").lower()
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind = f"{kind} in oneof {message.oneof_decl[field.oneof_index].name}"
            yield f"{name}.{field.name} = {field.number}: {kind}"
        yield from _types(name, message.nested_type, message.enum_type)
