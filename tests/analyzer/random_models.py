"""A grammar of models with branches, loops, jumps, aliasing, in-place writes, closures and helpers."""

import random

PREAMBLE = """\
import math

import numpy as np

from sitegraph import deterministic, dist, factor, model, observe, sample


def bump(cells, at, amount):
    cells[at] += amount


def soft(value, knee):
    if value < knee:
        return 0.5 * value
    if value > 1.5:
        return 1.0
    return math.sin(value)


def noisy(name, centre):
    return sample(name, dist.Normal(np.tanh(centre), 1.0))


class Box:
    def __init__(self, content):
        self.content = content

    def swap(self, new):
        old, self.content = self.content, new
        return old


@model
def generated(y, g, hidden):
    a = sample("a", dist.Normal(0.0, 1.0))
    b = sample("b", dist.HalfNormal(1.0))
    c = 0.25
    u = sample("u", dist.Normal(0.0, 1.0), shape=4)
    v = np.zeros(4)
    w = v[::-1]
    m = np.ones((4, 2))
    rows = [0.5, a]
    same = rows
    table = {"p": 0.1, "q": b}
    box = Box(0.3)
"""
EPILOGUE = """\
    observe("end", dist.Normal(np.tanh(v + c + m[:, 1] - m[:, 0]), 1.0), y)
    observe("rest", dist.Normal(np.tanh(a + b + sum(same) + table["p"] + table["q"] + box.content + u.sum()), 1.0), 0.2)
"""


class ModelGenerator:
    def __init__(self, seed, *, opaque):
        """An `opaque` model may use unsupported constructs, and latents that only some runs reach."""
        self.random = random.Random(seed)
        self.opaque = opaque
        self.name_count = 0

    def pick_one(self, *options):
        option = self.random.choice(options)
        return option() if callable(option) else option

    def create_name(self, prefix):
        self.name_count += 1
        return f"{prefix}{self.name_count}"

    def generate_index(self, loops):
        loop_variable = self.pick_one(*loops) if loops else "1"
        return self.pick_one(
            "0",
            "-1",
            "2",
            loop_variable,
            loop_variable,
            f"{loop_variable} - 1",
            f"g[{loop_variable}]",
            f"({loop_variable} + 1) % 4",
            f"3 - {loop_variable}",
        )

    def generate_expression(self, loops, depth=0):
        def generate_operand():
            return self.generate_expression(loops, depth + 1)

        def generate_element():
            return f"{self.pick_one('u', 'v', 'w', 'y')}[{self.generate_index(loops)}]"

        leaves = [
            "a",
            "b",
            "c",
            "0.7",
            generate_element,
            generate_element,
            "rows[-1]",
            "same[0]",
            'table["p"]',
            "box.content",
        ]
        leaves += [
            lambda: f"m[{self.generate_index(loops)}, {self.pick_one(0, 1)}]",
            *(f"0.3 * {loop_variable}" for loop_variable in loops),
        ]
        if depth > 1:
            return self.pick_one(*leaves)
        return self.pick_one(
            *leaves,
            lambda: f"({generate_operand()} + {generate_operand()})",
            lambda: f"({generate_operand()} - {generate_operand()})",
            lambda: f"np.tanh({generate_operand()} * {generate_operand()})",
            lambda: f"soft({generate_operand()}, 0.1234)",
            lambda: f"({generate_operand()} if {self.generate_condition(loops)} else {generate_operand()})",
            lambda: f"np.tanh({self.pick_one('v.sum()', 'u @ v', 'np.mean(w[1:])', 'np.sum(u[g] * y)', 'len(rows)')})",
            lambda: f"np.tanh(sum(k * {generate_operand()} for k in range(3)))",
            lambda: f"np.tanh(box.swap({generate_operand()}))",
            lambda: f"(lambda k: k * c)(np.tanh({generate_operand()}))",
            lambda: f"hidden({generate_operand()})" if self.opaque else "y[2]",
        )

    def generate_condition(self, loops, *, data_only=False):
        loop_variable = self.pick_one(*loops) if loops else "2"
        data = [
            f"y[{loop_variable}] > 0",
            f"{loop_variable} == 0",
            f"{loop_variable} % 2",
            f"g[{loop_variable}] != 1",
            f"0 < {loop_variable} < 3",
        ]
        latent = [
            "a > 0.1234",
            "c < 0.2345",
            f"u[{loop_variable}] > 0.3456",
            f"v[{loop_variable}] > 0.4567 or b < 0.5678",
        ]
        return self.pick_one(*data, *([] if data_only else latent))

    def generate_address(self, prefix, loops):
        name = f'"{self.create_name(prefix)}"'
        return f"({name}, {', '.join(loops)})" if loops else name

    def generate_block(self, loops, depth, is_deterministic):
        """`is_deterministic` means that every run takes the same path here, so that a new latent is compilable."""
        lines = []
        for _ in range(self.random.randint(1, 3) if depth else self.random.randint(3, 6)):
            lines += self.generate_statement(loops, depth, is_deterministic)
        return ["    " + line for line in lines]

    def generate_statement(self, loops, depth, is_deterministic):
        def pick_value():
            return self.generate_expression(loops)

        def pick_index():
            return self.generate_index(loops)

        def generate_observation():
            address = self.generate_address("y", loops)
            return f"observe({address}, dist.Normal({pick_value()}, 1.0), y[{pick_index()}])"

        def generate_latent():
            target = self.pick_one("c", "a", f"v[{pick_index()}]", 'table["q"]')
            return (
                f"{target} = noisy({self.generate_address('x', loops)}, {pick_value()})"
                if is_deterministic or self.opaque
                else "pass"
            )

        simple = [
            lambda: f"{self.pick_one('a', 'c', 'c', 'box.content')} = {pick_value()}",
            lambda: f"c += {pick_value()}",
            lambda: f"a, c = c, {pick_value()}",
            lambda: f"{self.pick_one('u', 'v', 'w')}[{pick_index()}] {self.pick_one('=', '+=', '*=')} {pick_value()}",
            lambda: f"m[{pick_index()}] = m[{pick_index()}, ::-1] * 0.5 + {pick_value()}",
            lambda: f"m[:, {self.pick_one(0, 1)}] += 0.5 * {self.pick_one('u', 'w')}",
            lambda: self.pick_one(
                "v[1:] = v[:-1]", "w *= 0.5", "v[g] += u", "np.add.at(v, g, u)", "v[:] = np.cumsum(u)"
            ),
            lambda: self.pick_one("u = np.tanh(u + v)", "u = u[::-1] * 0.9", "u = u.copy()"),
            lambda: (
                f"{self.pick_one('rows', 'same')}.append({pick_value()})" if is_deterministic or self.opaque else "pass"
            ),
            lambda: f"rows[{self.pick_one(0, 1, -1)}] = {pick_value()}",
            lambda: f'table["{self.pick_one("p", "q")}"] = {pick_value()}',
            lambda: f"bump({self.pick_one('v', 'w', 'u')}, {pick_index()}, {pick_value()})",
            lambda: f"v[:] = [np.tanh(u[k] + {pick_value()}) for k in range(4)]",
            generate_observation,
            generate_observation,
            lambda: f"factor({self.generate_address('f', loops)}, -0.1 * np.tanh({pick_value()}) ** 2)",
            lambda: f"deterministic({self.generate_address('d', loops)}, {pick_value()})",
            generate_latent,
            generate_latent,
            lambda: f"hidden({pick_value()}, {self.pick_one('v', 'same', 'w')})" if self.opaque else "pass",
        ]
        kind = self.pick_one("simple", "simple", "simple", "if", "for", "other") if depth < 3 else "simple"
        if kind == "if":
            data_only = self.pick_one(True, False)
            lines = [
                f"if {self.generate_condition(loops, data_only=data_only)}:",
                *self.generate_block(loops, depth + 1, is_deterministic and data_only),
            ]
            return lines + self.pick_one(
                [], lambda: ["else:", *self.generate_block(loops, depth + 1, is_deterministic and data_only)]
            )
        if kind == "for" and len(loops) < 2:
            return self.generate_loop(loops, depth, is_deterministic)
        if kind == "other" and self.opaque:
            body = [
                *self.generate_block(loops, depth + 1, False),
                f"    c = math.sqrt({pick_value()})",
                *self.generate_block(loops, 3, False),
            ]
            return self.pick_one(
                ["try:", *body, "except ValueError:", *self.generate_block(loops, depth + 1, False)],
                [
                    f"match int({pick_value()} > 0.321):",
                    "    case 0:",
                    *("    " + line for line in self.generate_block(loops, 3, False)),
                ],
                [f"if {self.generate_condition(loops)} and a > 1:", "    return c"],
            )
        return [self.pick_one(*simple)]

    def generate_loop(self, loops, depth, is_deterministic):
        loop_variable = self.create_name("i")
        data_only = self.pick_one(True, True, False)
        inner_loops = [*loops, loop_variable]
        jump = self.pick_one(
            [],
            [],
            lambda: [
                f"    if {self.generate_condition(inner_loops, data_only=data_only)}:",
                f"        {self.pick_one('break', 'continue')}",
            ],
        )
        is_deterministic = is_deterministic and (data_only or not jump)
        body = [
            *self.generate_block(inner_loops, depth + 1, is_deterministic),
            *jump,
            *self.generate_block(inner_loops, 3, is_deterministic),
        ]
        header = self.pick_one(
            [f"for {loop_variable} in range(4):"],
            [f"for {loop_variable} in range(1, len(y)):"],
            [f"for {loop_variable}, _ in enumerate(y):"],
            [f"for {loop_variable} in reversed(range(3)):"],
            [f"for {loop_variable} in range({loops[0] if loops else 2}):"],
            [f"{loop_variable} = -1", f"while {loop_variable} < 2:", f"    {loop_variable} += 1"],
        )
        return header + body + self.pick_one([], [], [], ["else:", "    c = 0.5 * c"])


def generate_source(seed, *, opaque=False):
    return PREAMBLE + "\n".join(ModelGenerator(seed, opaque=opaque).generate_block([], 0, True)) + "\n" + EPILOGUE


def hidden(value, cells=None):
    """A function whose source is unavailable to the walker."""
    if cells is not None:
        cells[0] = 0.5 * cells[-1] + 0.1 * value
    return 0.5 * value


hidden.__code__ = hidden.__code__.replace(co_filename="<hidden>")
