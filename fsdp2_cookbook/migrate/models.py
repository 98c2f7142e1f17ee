"""Tells which expressions of a file may be a model that FSDP1 wraps."""

import re
from collections.abc import Collection
from typing import Any

import libcst as cst

from .edits import Edits
from .python_file import last_name, root_of

MODEL_LIKE = re.compile(r"(?i)model|net(work)?$|^module$|policy|fsdp|^(self\.)?m$")


class Models:
    def __init__(self, edits: Edits, wrappers: Collection[cst.Call]) -> None:
        self.edits, self.file, self.flow = edits, edits.file, edits.flow
        self.wrappers = wrappers
        self.has_ddp = self.file.mentions("^DistributedDataParallel$")

    def is_wrapped(self, node: Any) -> bool:
        """On at least one path."""
        passed: list[Any] = []
        if any(origin in self.wrappers for origin in self.flow.origins(node, passed)):
            return True
        hints = [
            p.annotation for p in passed if isinstance(p, cst.Param) and p.annotation
        ]
        return any(self.file.fsdp1_name(hint.annotation) == "FSDP" for hint in hints)

    def is_only_wrapped(self, node: Any) -> bool:
        """On every path that has no plain model, so never DDP's wrapper."""
        origins = self.flow.origins(node)
        surely = all(origin in self.wrappers for origin in origins)
        return self.is_wrapped(node) and (surely or not self.has_ddp)

    def is_compiled(self, node: Any) -> bool:
        passed: list[Any] = []
        self.flow.origins(node, passed)
        calls = (one for one in passed if isinstance(one, cst.Call))
        return any(self.file.imported(call.func) == "torch.compile" for call in calls)

    def may_be_wrapped(self, node: Any) -> bool:
        """It looks like a model, and comes from where this file cannot see."""
        if self.is_wrapped(node) or self.is_inside_wrapped(node):
            return True
        if isinstance(node, cst.Attribute) and last_name(node) == "module":
            return self.may_be_wrapped(node.value)
        if self.file.imported(node) or not MODEL_LIKE.search(last_name(node)):
            return False
        for origin in self.flow.origins(node):
            if not isinstance(origin, cst.Call):
                return True
            from_factory = last_name(origin.func).islower() and self.file.imported(
                origin.func
            )
            if (
                from_factory
                and not self.wrappers
                and not from_factory.endswith("from_pretrained")
            ):
                return True
        return False

    def is_inside_wrapped(self, node: Any) -> bool:
        """A submodule, or the model under the name that it had before the wrapping."""
        part = node
        while isinstance(part, cst.Attribute | cst.Subscript):
            if self.is_wrapped(part := part.value):
                return True
        base, file = root_of(node), self.file
        return isinstance(base, cst.Name) and any(
            file.text_of(arg.value) == base.value
            and file.end(call) < file.start(node)
            and self.flow.reaching(arg.value) == self.flow.reaching(base)
            for call in self.wrappers
            for arg in call.args[:1]
        )

    def optimizes_wrapped(self, node: Any) -> bool:
        return any(
            last_name(use) in ("parameters", "named_parameters")
            and self.is_wrapped(use.value)
            for origin in self.flow.origins(node)
            if isinstance(origin, cst.Call)
            for use in self.file.inside(origin, cst.Attribute)
        )
