"""Runs the shipped PTX without a GPU, by translating each instruction to C.

Threads run sequentially, so barriers and shared memory are not supported. Like a GPU, it reports an access that is
misaligned or outside every allocation.
"""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

_PRELUDE = """
#include <math.h>
#include <stdint.h>
#include <string.h>
typedef uint8_t u8, b8, pred; typedef uint16_t u16, b16; typedef uint32_t u32, b32; typedef uint64_t u64, b64;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
typedef float f32; typedef _Float16 f16;
static inline f32 as_f32(u64 bits) { u32 low = bits; f32 value; memcpy(&value, &low, 4); return value; }
static inline f16 as_f16(u64 bits) { u16 low = bits; f16 value; memcpy(&value, &low, 2); return value; }
static inline u64 of_f32(f32 value) { u32 bits; memcpy(&bits, &value, 4); return bits; }
static inline u64 of_f16(f16 value) { u16 bits; memcpy(&bits, &value, 2); return bits; }
static inline s32 saturate_s32(f32 x) { return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : x < -0x1p31f ? INT32_MIN : x; }
static inline int is_valid_access(const u64 *allocations, u64 address, u64 size) {
    for (; allocations[0]; allocations += 2)
        if (allocations[0] <= address && address + size <= allocations[1]) return address % size == 0;
    return 0;
}
"""
_LAUNCH = """
u64 launch(const u32 *grid, const u32 *block, void **parameters, const u64 *allocations) {
    u32 c[3], t[3];
    for (c[2] = 0; c[2] < grid[2]; c[2]++) for (c[1] = 0; c[1] < grid[1]; c[1]++) for (c[0] = 0; c[0] < grid[0]; c[0]++)
        for (t[2] = 0; t[2] < block[2]; t[2]++) for (t[1] = 0; t[1] < block[1]; t[1]++)
            for (t[0] = 0; t[0] < block[0]; t[0]++)
                if (run_thread(c, grid, t, block, parameters, allocations)) return 1;
    return 0;
}
"""
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "mad": "{0} * {1} + {2}",
    "div": "{0} / {1}",
    "rem": "{0} % {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "shl": "{0} << {1}",
    "shr": "{0} >> {1}",
    "mov": "{0}",
    "cvta": "{0}",
}
_FLOAT_EXPRESSIONS = {
    "fma": "fmaf({0}, {1}, {2})",
    "rcp": "1.0f / {0}",
    "abs": "fabsf({0})",
    "min": "fminf({0}, {1})",
    "max": "fmaxf({0}, {1})",
    "copysign": "copysignf({1}, {0})",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _get_type_size(ptx_type):
    return int(ptx_type[1:]) // 8


def _emit_read(operand, ptx_type):
    """Return a C expression for `operand`. Registers are stored as 64 bits, and interpreted as `ptx_type`."""
    if special := re.fullmatch(r"%(n?tid|n?ctaid)\.([xyz])", operand):
        return f"{special[1]}[{'xyz'.index(special[2])}]"
    bits = operand.replace("%", "_").replace("0f", "0x", operand.startswith("0f"))
    if ptx_type == "pred":
        return f"({bits} & 1)"
    return f"as_{ptx_type}({bits})" if ptx_type[0] == "f" else f"(({ptx_type}){bits})"


def _emit_write(register, ptx_type, value):
    bits = f"of_{ptx_type}({value})" if ptx_type[0] == "f" else f"({ptx_type})({value})"
    return f"{register.replace('%', '_')} = {bits};"


def _emit_memory_access(opcode, modifiers, ptx_type, operands):
    address_operand, registers = operands[::-1] if opcode == "ld" else operands
    registers = registers.strip("{}").replace(" ", "").split(",")
    if "param" in modifiers:
        return _emit_write(
            registers[0], ptx_type, f"*({ptx_type} *)parameters[{address_operand.strip('[]').split('_')[-1]}]"
        )
    byte_count = _get_type_size(ptx_type) * len(registers)
    address = address_operand.strip("[]").replace("%", "_")
    lines = [f"u64 at = {address}; if (!is_valid_access(allocations, at, {byte_count})) return 1;"]
    for index, register in enumerate(registers):
        element = f"(({ptx_type} *)at)[{index}]"
        lines.append(
            _emit_write(register, ptx_type, element)
            if opcode == "ld"
            else f"{element} = {_emit_read(register, ptx_type)};"
        )
    return "{ " + " ".join(lines) + " }"


def _emit_comparison(operator, left, right):
    if operator == "nan":
        return f"isunordered({left}, {right})"
    unordered = f"isunordered((f32){left}, (f32){right})"
    comparison = f"{left} {_COMPARISONS[operator[:2]]} {right}"
    return f"{unordered} || {comparison}" if operator.endswith("u") else f"!{unordered} && {comparison}"


def _emit_instruction(text):
    name, _, operand_text = text.partition(" ")
    opcode, *modifiers = name.split(".")
    operands = re.findall(r"\{[^}]*\}|[^,\s]+", operand_text)
    if opcode == "ret":
        return "return 0;"
    if opcode == "bra":
        return f"goto {operands[0].lstrip('$')};"
    ptx_type = modifiers[-1]
    if opcode in ("ld", "st"):
        return _emit_memory_access(opcode, modifiers, ptx_type, operands)
    target, *sources = operands
    if opcode == "mov" and target.startswith("{"):
        halves = target.strip("{}").replace(" ", "").split(",")
        width = 4 * _get_type_size(ptx_type)
        parts = (f"{_emit_read(sources[0], ptx_type)} >> {width * index}" for index in range(2))
        return " ".join(
            _emit_write(half, f"b{width}", part) for half, part in zip(halves, parts, strict=True)
        )
    if opcode == "mov" and sources[0].startswith("{"):
        width = 4 * _get_type_size(ptx_type)
        low, high = (_emit_read(half.strip(), f"b{width}") for half in sources[0].strip("{}").split(","))
        return _emit_write(target, ptx_type, f"{low} | (u64){high} << {width}")
    values = [_emit_read(source, ptx_type) for source in sources]
    if opcode == "setp":
        return _emit_write(target, "pred", _emit_comparison(modifiers[0], *values))
    if opcode == "selp":
        return _emit_write(target, ptx_type, f"{_emit_read(sources[2], 'pred')} ? {values[0]} : {values[1]}")
    if opcode == "cvt":
        assert modifiers[:-2] in ([], ["rn"]) or modifiers[:2] == ["rzi", "s32"], text
        return _emit_write(
            target, modifiers[-2], f"saturate_s32({values[0]})" if "rzi" in modifiers else values[0]
        )
    assert not {"hi", "sat", "cc"} & set(modifiers), text
    if "wide" in modifiers:
        ptx_type = f"{ptx_type[0]}{16 * _get_type_size(ptx_type)}"
        values = [f"({ptx_type}){value}" for value in values[:2]] + [
            _emit_read(addend, ptx_type) for addend in sources[2:]
        ]
    expressions = _EXPRESSIONS | _FLOAT_EXPRESSIONS if ptx_type[0] == "f" else _EXPRESSIONS
    return _emit_write(target, ptx_type, expressions[opcode].format(*values))


def _translate_to_c(ptx):
    body = re.sub(r"//.*", "", ptx[ptx.index("{") + 1 : ptx.rindex("}")])
    lines = [f"u64 _{name} = 0;" for name in sorted(set(re.findall(r"%([a-z]+\d+)", body)))]
    for statement in re.split(r";|(?<=:)\n", body):
        statement = " ".join(statement.split()).lstrip("{} ")
        if statement.endswith(":"):
            lines.append(f"{statement.lstrip('$')};")
        elif guard := re.fullmatch(r"@(!?)(%p\d+) (.*)", statement):
            lines.append(f"if ({guard[1]}{_emit_read(guard[2], 'pred')}) {{ {_emit_instruction(guard[3])} }}")
        elif statement and not statement.startswith((".reg", ".pragma")):
            lines.append(_emit_instruction(statement))
    sizes = ", ".join(f"const u32 *{name}" for name in ("ctaid", "nctaid", "tid", "ntid"))
    signature = f"static inline int run_thread({sizes}, void **parameters, const u64 *allocations) {{"
    return "\n".join([_PRELUDE, signature, *lines, "}", _LAUNCH])


class PtxProgram:
    def __init__(self, ptx):
        (self.entry,) = re.findall(r"\.entry (\w+)", ptx)
        self.parameter_sizes = [
            _get_type_size(ptx_type) for ptx_type in re.findall(r"\s\.param \.(\w+) ", ptx)
        ]
        with tempfile.TemporaryDirectory() as directory:
            library_path = Path(directory, "kernel.so")
            options = [
                "-w",
                "-O1",
                "-shared",
                "-fPIC",
                "-fwrapv",
                "-ffp-contract=off",
                "-fno-strict-aliasing",
            ]
            command = ["cc", *options, "-x", "c", "-", "-o", library_path, "-lm"]
            subprocess.run(command, input=_translate_to_c(ptx), text=True, check=True)
            self._launch = ctypes.CDLL(str(library_path)).launch

    def read_parameters(self, address):
        """Copy the kernel parameters, as the driver does at launch. `address` is an array of one pointer for each."""
        pointers = (ctypes.c_void_p * len(self.parameter_sizes)).from_address(address)
        return [
            ctypes.string_at(pointer, size)
            for pointer, size in zip(pointers, self.parameter_sizes, strict=True)
        ]

    def run(self, grid, block, parameters, allocations):
        """Run the kernel. Return False if a thread accessed memory outside `allocations`, a list of (start, end)."""
        arrays = (
            np.array(grid, np.uint32),
            np.array(block, np.uint32),
            np.array([*allocations, (0, 0)], np.uint64),
        )
        grid_pointer, block_pointer, allocations_pointer = (
            ctypes.c_void_p(array.ctypes.data) for array in arrays
        )
        return not self._launch(
            grid_pointer, block_pointer, (ctypes.c_char_p * len(parameters))(*parameters), allocations_pointer
        )


load_program = functools.cache(PtxProgram)
