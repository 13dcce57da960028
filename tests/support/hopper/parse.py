"""Parses PTX text into a list of instructions."""

import re
from typing import NamedTuple

_WAIT_LOOP = re.compile(r"AGAIN: mbarrier\.try_wait\S* over, (.*?); @!over bra AGAIN;")
_SCOPE = re.compile(r"^\s*\{\s*(\.reg.*;)\s*\}\s*$", re.MULTILINE)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")


class Instruction(NamedTuple):
    guard: str | None
    parts: tuple[str, ...]  # the opcode, split at its dots
    operands: tuple
    text: str


class Program(NamedTuple):
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, int]


def _operand(text):
    """A name or number; a list, for a vector; or a tuple, for what is inside brackets."""
    if text[0] == "{":
        return [part.strip() for part in text[1:-1].split(",")]
    if text[0] == "[":
        return tuple(_operand(part) for part in _OPERAND.findall(text[1:-1].replace("+", ",")))
    return text


def parse(ptx):
    """The longest kernel of a PTX module, as a program."""
    header, _, body = max(ptx.split(".entry"), key=len).partition("{")
    parameters = re.findall(r"\w+_param_\d+", header)
    body = re.sub(r"//.*", "", body.rpartition("}")[0])
    body = _SCOPE.sub(r"\1", _WAIT_LOOP.sub(r"mbarrier.wait \1;", body))
    body = re.sub(r"^\s*[{}]\s*$", "", body, flags=re.MULTILINE)
    instructions, labels = [], {}
    for statement in body.split(";"):
        text = statement.strip()
        while label := re.match(r"([$\w]+):(?!:)\s*", text):
            labels[label[1]], text = len(instructions), text[label.end() :]
        if text and not text.startswith("."):
            guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", text, re.DOTALL).groups()
            operands = tuple(map(_operand, _OPERAND.findall(rest)))
            instructions.append(Instruction(guard, tuple(opcode.split(".")), operands, text[:120]))
    return Program(parameters, instructions, labels)
