"""Runs Block text on NumPy arrays, as docs/block.md defines it. It shares no code with kbuild.

Tensors are reachable only as the text moves them, so a missing `reshape`, `dma_in` or `adjust_buffer` shows.
"""

import math
import re

import numpy as np


class Fault(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Fault(message)


def divide(a, b):
    return a / b if a.dtype.kind == "f" else np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def shift(direction):
    return lambda a, count: direction(a, count.astype(a.dtype))


OPERATIONS = {name: getattr(np, name) for name in ("add", "abs", "sqrt", "exp", "log", "sin", "cos", "tanh", "copy")}
OPERATIONS |= {"sub": np.subtract, "mul": np.multiply, "div": divide, "mod": np.fmod, "neg": np.negative}
OPERATIONS |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal}
OPERATIONS |= {"ne": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.logical_not}
OPERATIONS |= {"min": np.fmin, "max": np.fmax, "clamp": np.clip, "select": np.where, "atan2": np.arctan2}
OPERATIONS |= {"pow": np.power, "shl": shift(np.left_shift), "shr": shift(np.right_shift)}
OPERATIONS |= {"rsqrt": lambda a: 1 / np.sqrt(a)}


def parse(lines):
    """Pairs of a line and, if it opens a brace, the pairs within."""
    found = []
    for line in filter(None, map(str.strip, lines)):
        if line == "}":
            break
        found.append((line[:-2], parse(lines)) if line.endswith(" {") else (line, None))
    return found


def kernels_in(text):
    found = {}
    for head, sections in parse(iter(text.splitlines())):
        name, parameters = re.fullmatch(r"kernel (\w+)\((.*)\)", head).groups()
        found[name] = Kernel(parameters.split(";"), dict(sections))
    return found


class Kernel:
    def __init__(self, parameters, sections):
        require(list(sections) == ["tensors", "distribution", "buffers", "arguments", "compute"], "wrong sections")
        self.parameters = parameters
        self.compute = sections["compute"]
        self.arguments = [line for line, _ in sections["arguments"]]
        self.tensors, self.distribution, self.buffers = (
            dict(line.split(" = ") for line, _ in sections[name]) for name in ("tensors", "distribution", "buffers")
        )

    def run(self, arguments):
        """Changes the arrays among `arguments`, and gives the number of `dma_in`s."""
        machine = Machine(self, arguments)
        with np.errstate(all="ignore"):
            machine.execute(self.compute)
        return machine.transfers


class Machine:
    def __init__(self, kernel, arguments):
        self.kernel = kernel
        self.memory = {name: arguments[name] for name in kernel.parameters}
        self.variables, self.temporaries, self.buffers = {}, {}, {}
        self.positions = dict.fromkeys(kernel.buffers, 0)  # where each buffer's next `dma_in` starts
        self.loops = []  # the present range of each enclosing loop
        self.transfers = 0
        for line in kernel.arguments:
            name, sign, rest = re.fullmatch(r"var (\w+) ([:=]) (.*)", line).groups()
            require(name not in self.variables and name not in kernel.tensors, f"{name} is declared twice")
            value = arguments[name] if sign == ":" else math.prod(map(self.size, rest.split(" * ")))
            self.variables[name] = np.array(value, rest if sign == ":" else "int64")
        for name, array in self.memory.items():
            require((array.shape, array.dtype) == self.layout(name), f"{name} is not as declared")

    def size(self, text):
        name, _, dimension = text.partition(".dim.")
        return self.memory[name].shape[int(dimension)] if dimension else int(self.variables.get(text, text))

    def layout(self, name):
        pattern = r"\{((?:\{\w+\};)+) elem : (\d+); type : ([a-z]+\d*)(?:x(\d))?\}"
        dimensions, size, dtype, lanes = re.fullmatch(pattern, self.kernel.tensors[name]).groups()
        require(int(size) == np.dtype(dtype).itemsize * int(lanes or 1), f"{name} has the wrong element size")
        return tuple(map(self.size, re.findall(r"\w+", f"{dimensions} {lanes or ''}"))), np.dtype(dtype)

    def execute(self, statements):
        for line, body in statements:
            name, inside = re.fullmatch(r"(\w+) ?\((.*)\)", line).groups()
            if name == "loop":
                self.loop(re.findall(r"\{dim : (\S+), block : (\w+)\}", inside), body)
            elif name in ("reshape", "dma_in", "adjust_buffer"):
                getattr(self, name)(*inside.split(", "))
            else:
                self.operate(name, *inside.split(", "))

    def loop(self, ranges, body):
        for dimension, _ in ranges:
            require(dimension.split(".")[0] in self.kernel.distribution, f"{dimension} has no distribution")
        ((length, step),) = {(self.size(dimension), self.size(block)) for dimension, block in ranges}
        whole = self.loops[-1] if self.loops else range(length)
        for start in range(0, len(whole), step):
            self.loops.append(whole[start : start + step])
            self.temporaries = {}
            self.execute(body)
            self.loops.pop()

    def reshape(self, source, target):
        shape, dtype = self.layout(target)
        self.memory.setdefault(target, np.empty(shape, dtype))[...] = self.memory[source].reshape(shape)

    def dma_in(self, name):
        require(name in self.kernel.buffers, f"{name} has no buffer")
        start, capacity = self.positions[name], self.size(self.kernel.buffers[name].strip("{}"))
        self.buffers[name] = self.memory[name][start : start + capacity].copy()
        self.transfers += 1

    def adjust_buffer(self, name):
        self.positions[name] += len(self.buffers.pop(name))

    def operate(self, name, *operands):
        require(len(self.loops) == 2, f"{name} is outside the inner loop")
        *sources, target = operands
        if name in ("cast", "bitcast"):
            value, dtype = self.read(sources[0]), sources[1]
            result = value.astype(dtype) if name == "cast" else value.view(dtype)
        else:
            values = list(map(self.read, sources))
            alike = values[1:] if name == "select" else values[:1] if name in ("shl", "shr") else values
            require(len({value.dtype for value in alike}) == 1, f"{name} mixes types")
            result = OPERATIONS[name](*values)
        self.write(target, np.asarray(result))

    def read(self, operand):
        if constant := re.fullmatch(r"(\w+)\((.*)\)", operand):
            dtype, digits = constant.groups()
            return np.array(float(digits) if "float" in dtype else int(digits), dtype)
        if "." not in operand:
            return (self.temporaries if operand.startswith("%") else self.variables)[operand]
        name, place, *lane = operand.split(".")
        require(place == "buffer", f"{operand} is read with no DMA")
        require(name in self.buffers, f"the buffer of {name} is read, but was never filled")
        tile, part = self.loops
        return self.buffers[name][(slice(part.start - tile.start, part.stop - tile.start), *map(int, lane))]

    def write(self, operand, value):
        if operand.startswith("%"):
            self.temporaries[operand] = value
            return
        name, place, *lane = operand.split(".")
        require(place == "tensor" and value.dtype == self.memory[name].dtype, f"{operand} cannot take {value.dtype}")
        self.memory[name][(slice(self.loops[1].start, self.loops[1].stop), *map(int, lane))] = value
