"""Rewrites right recursion in a GBNF grammar as repetition.

An Earley parser completes every open level of a right recursion at each character, so a token's cost grows with the
reply. Repetition has no such cost. The rules that end in each other are linear equations, which Arden's rule solves:
A = x A | y has the solution A = x* y.
"""

import contextlib
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

MAX_NEW_RULES = 4096

Token = tuple[str, str]  # its kind, and its text
Body = list[Token]
Equation = dict[str, Body]  # for each rule that a body can end in, what comes before that

_END = ""  # in an equation, stands for ending in no rule
_OPEN: Token = "mark", "("
_CLOSE: Token = "mark", ")"
_OR: Token = "mark", "|"


def nesting(token: Token) -> int:
    """Returns the change that a token makes to the depth of brackets."""
    return {_OPEN: 1, _CLOSE: -1}.get(token, 0)


def without_right_recursion(rules: dict[str, Body]) -> dict[str, Body]:
    """Returns rules for the same language. They are the given ones if the solution is too large, or has no end."""
    recursive = _on_cycles({name: set(_last_names(body)) for name, body in rules.items()})
    if len(recursive) > MAX_NEW_RULES:
        return rules
    solved = dict(rules)

    def named(body: Body) -> Body:
        name = f"#{len(solved)}"  # no name in GBNF has this sign
        solved[name] = body
        return [("name", name)]

    equations: dict[str, Equation] = {}
    users: dict[str, dict[str, None]] = defaultdict(dict)  # the rules whose equations end in each
    for name in (name for name in rules if name in recursive):
        equations[name] = {last: named(body) for last, body in _equation(rules[name], recursive).items()}
        for last in equations[name]:
            users[last][name] = None
    while equations:
        name, equation = equations.popitem()
        loop = equation.pop(name, None)
        if loop:
            equation = {last: named([*loop, ("repeat", "*"), *body]) for last, body in equation.items()}
        if not equation:
            return rules
        solved[name] = _either([body if last == _END else [*body, ("name", last)] for last, body in equation.items()])
        for user in (user for user in users.pop(name, ()) if user in equations):
            before = equations[user].pop(name)
            for last, body in equation.items():
                others = [equations[user][last]] if last in equations[user] else []
                equations[user][last] = named(_either([*others, before + body]))
                users[last][user] = None
            if len(solved) > len(rules) + MAX_NEW_RULES:
                return rules
    return solved


def _on_cycles(edges: Mapping[str, set[str]]) -> set[str]:
    """Returns the nodes that both lead to a cycle and can be reached from one."""
    backward: dict[str, set[str]] = {node: set() for node in edges}
    for node, targets in edges.items():
        for target in targets:
            backward[target].add(node)
    left = set(edges)
    for graph in edges, backward:
        sorter = TopologicalSorter(graph)
        with contextlib.suppress(CycleError):  # it still gives all that no cycle holds up
            sorter.prepare()
        while ready := sorter.get_ready():
            left.difference_update(ready)
            sorter.done(*ready)
    return left


def _last_names(body: Body) -> Iterator[str]:
    for alternative in _alternatives(body):
        _, last, _ = _split_last(alternative)
        if last[:1] == [_OPEN]:
            yield from _last_names(last[1:-1])
        elif last:
            yield last[0][1]


def _equation(body: Body, unknowns: Container[str]) -> Equation:
    found: dict[str, list[Body]] = defaultdict(list)
    for alternative in _alternatives(body):
        before, last, is_optional = _split_last(alternative)
        if not any(name in unknowns for name in _last_names(last)):
            found[_END].append(alternative)
            continue
        if is_optional:
            found[_END].append(before)
        if last[0] == _OPEN:
            for name, inner in _equation(last[1:-1], unknowns).items():
                found[name].append([*before, _OPEN, *inner, _CLOSE])
        else:
            found[last[0][1]].append(before)
    return {name: _either(bodies) for name, bodies in found.items()}


def _split_last(alternative: Body) -> tuple[Body, Body, bool]:
    """Cuts off a last name or group, if it comes once at most, and tells whether it is optional."""
    is_optional = alternative[-1:] == [("repeat", "?")]
    tokens = alternative[:-1] if is_optional else alternative
    if not tokens or (tokens[-1][0] != "name" and tokens[-1] != _CLOSE):
        return alternative, [], False
    start = len(tokens) - 1
    depth = nesting(tokens[start])
    while depth:
        start -= 1
        depth += nesting(tokens[start])
    return tokens[:start], tokens[start:], is_optional


def _alternatives(body: Body) -> list[Body]:
    alternatives: list[Body] = [[]]
    depth = 0
    for token in body:
        depth += nesting(token)
        if token == _OR and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return alternatives


def _either(bodies: list[Body]) -> Body:
    return [token for body in bodies for token in (_OR, *body)][1:]
