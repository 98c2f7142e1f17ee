"""Follows a value back through variables, branches and the file's own functions."""

from collections.abc import Sequence
from typing import Any

import libcst as cst
from libcst.metadata import Assignment

from .python_file import Node, PythonFile, last_name

SAME_MODEL = ("to", "cuda", "cpu", "train", "eval", "requires_grad_")


class Flow:
    def __init__(self, file: PythonFile) -> None:
        self.file = file

    def function_of(self, node: Node) -> Any:
        return self.file.around(node, cst.FunctionDef, cst.Lambda)

    def block_of(self, node: Node) -> Any:
        """The block that must be entered to run it. A ``with`` is always entered."""
        block = self.file.around(node, cst.BaseSuite, cst.Module)
        owner = self.file.parents.get(block)
        return self.block_of(owner) if isinstance(owner, cst.With) else block

    def bindings(self, use: Node) -> list[Any]:
        """Every place that binds a variable, or an attribute of ``self``."""
        file = self.file
        if isinstance(use, cst.Name):
            scope = file.scopes.get(use)
            found = scope[use.value] if scope else ()
            return [one.node for one in found if isinstance(one, Assignment)]
        owner = file.around(use, cst.ClassDef)
        if not owner or not isinstance(use, cst.Attribute):
            return []
        return [
            other
            for other in file.inside(owner, cst.Attribute)
            if file.text_of(other) == f"self.{use.attr.value}" == file.text_of(use)
            and self.is_target(other)
        ]

    def is_target(self, node: Node) -> bool:
        parent = self.file.parents[node]
        if isinstance(parent, cst.Element):
            return self.is_target(self.file.parents[parent])
        return getattr(parent, "target", None) is node

    def reaching(self, use: Node) -> list[Any]:
        """The bindings whose value it may have here."""
        file, function = self.file, self.function_of(use)
        bindings = sorted(self.bindings(use), key=file.start, reverse=True)
        if len(bindings) < 2:
            return bindings
        near = [one for one in bindings if self.function_of(one) is function]
        earlier = [
            one
            for one in near
            if file.end(file.around(one, cst.Assign, cst.AnnAssign) or one)
            <= file.start(use)
        ]
        found: list[Any] = []
        blocks: list[Any] = []
        for one in (*earlier, *(other for other in bindings if other not in near)):
            if not any(block in file.ancestors(one) for block in blocks):  # overwritten
                found.append(one)
                if not isinstance(one, cst.Param):
                    blocks.append(self.block_of(one))
                if one in near and (not blocks or blocks[-1] in file.ancestors(use)):
                    break
        loop = file.around(use, cst.For, cst.While)
        if loop and not any(loop in file.ancestors(one) for one in found):
            found += [one for one in near if loop in file.ancestors(one)]
        return found

    def assigned(self, binding: Node) -> Any:
        """The right side of a plain ``name = value``, or None."""
        parent = self.file.parents[binding]
        if isinstance(parent, cst.AssignTarget):
            return self.file.parents[parent].value
        return parent.value if isinstance(parent, cst.AnnAssign) else None

    def single(self, node: Any) -> tuple[Any, list[Any]]:
        """Follow variables while each has one value. Also return their bindings."""
        trail: list[Any] = []
        while isinstance(node, cst.Name) and len(found := self.reaching(node)) == 1:
            if found[0] in trail or not (value := self.assigned(found[0])):
                break
            node, trail = value, [*trail, found[0]]
        return node, trail

    def means_the_same_at(self, node: Node, place: Node) -> bool:
        """Whether an expression can be moved there."""
        file = self.file
        for name in file.inside(node, cst.Name):
            bindings = self.bindings(name) if file.is_variable(name) else []
            if all(node in file.ancestors(one) for one in bindings):  # a lambda's own
                continue
            if file.scopes[place][name.value] != file.scopes[name][name.value]:
                return False
            between = range(file.start(name), file.start(file.statement_of(place)))
            if any(file.start(one) in between for one in bindings):
                return False
        return True

    def origins(self, node: Any, passed: list[Any] | None = None) -> list[Any]:
        """Where its value may come from. ``passed`` gains all that lies on the way."""
        passed = [] if passed is None else passed
        if node in passed:
            return []
        passed.append(node)
        steps = self.steps_back(node)
        if not steps:
            return [node]
        return [origin for step in steps for origin in self.origins(step, passed)]

    def steps_back(self, node: Any) -> Sequence[Any]:
        if isinstance(node, cst.IfExp):
            return node.body, node.orelse
        if isinstance(node, cst.Param):
            return self.arguments_for(node)
        if isinstance(node, cst.Name | cst.Attribute):
            if self.is_target(node):
                return self.values_of_target(node)
            return () if self.file.imported(node) else self.reaching(node)
        if isinstance(node, cst.Subscript):
            table: Any = self.single(node.value)[0]
            if isinstance(table, cst.Dict):
                return [element.value for element in table.elements]
        if isinstance(node, cst.Call):
            if self.file.imported(node.func) == "torch.compile":
                return [arg.value for arg in node.args[:1]]
            if (
                isinstance(node.func, cst.Attribute)
                and last_name(node.func) in SAME_MODEL
            ):
                return [node.func.value]
            if function := self.function_called(node):
                returns = self.file.inside(function, cst.Return)
                return [
                    r.value or r for r in returns if self.function_of(r) is function
                ]
        return ()

    def values_of_target(self, target: Node) -> Sequence[Any]:
        if value := self.assigned(target):
            return [value]
        element = self.file.parents[target]
        row = self.file.parents[element]
        if isinstance(element, cst.Element) and (value := self.assigned(row)):
            rows = self.steps_back(value) if isinstance(value, cst.Call) else [value]
            place, size = row.elements.index(element), len(row.elements)
            if all(len(getattr(one, "elements", ())) == size for one in rows):
                return [one.elements[place].value for one in rows]
        return ()

    def function_called(self, call: cst.Call) -> Any:
        """The function, method or ``__init__`` of this file that a call runs."""
        file, name = self.file, last_name(call.func)
        if isinstance(call.func, cst.Name):
            found = self.bindings(call.func)
            owner, name = found[0] if len(found) == 1 else None, "__init__"
        elif isinstance(call.func, cst.Attribute):
            is_own = file.text_of(call.func.value) == "self"
            made = None if is_own else self.single(call.func.value)[0]
            classes = self.bindings(made.func) if isinstance(made, cst.Call) else []
            classes = [one for one in classes if isinstance(one, cst.ClassDef)]
            owner = file.around(call, cst.ClassDef) if is_own else [*classes, None][0]
        else:
            return None
        if isinstance(owner, cst.ClassDef):
            methods = [m for m in owner.body.body if isinstance(m, cst.FunctionDef)]
            return next((m for m in methods if m.name.value == name), None)
        return owner if isinstance(owner, cst.FunctionDef) else None

    def arguments_for(self, param: cst.Param) -> Sequence[Any]:
        """What the file's own calls pass. Nothing if that is not known."""
        file, function = self.file, self.function_of(param)
        if not isinstance(function, cst.FunctionDef):
            return ()
        order = [*function.params.posonly_params, *function.params.params]
        owner = file.parents.get(file.parents[function])
        order = order[isinstance(owner, cst.ClassDef) :]
        names = {function.name.value, last_name(getattr(owner, "name", function))}
        found: list[Any] = []
        for call in file.all(cst.Call):
            if last_name(call.func) in names and self.function_called(call) is function:
                given = [
                    arg.value
                    for place, arg in enumerate(call.args)
                    if last_name(arg.keyword or arg) == param.name.value
                    or (not arg.keyword and order[place : place + 1] == [param])
                ]
                if any(arg.star for arg in call.args) or not (given or param.default):
                    return ()
                found.extend(given or filter(None, [param.default]))
        return found
