"""Memory accesses that Numba's arrays do not offer. In Numba's simulator the addresses are the host's."""

import ctypes
from typing import Any

import numpy as np
from numba import config, types

_HALVES_PER_LOAD = 8

if config.ENABLE_CUDASIM:

    def as_pointer(address: int, element: Any) -> Any:
        dtype = np.dtype(element.name)
        return np.frombuffer(memoryview((ctypes.c_byte * 2**40).from_address(int(address))), dtype)

    def load_halves(values: Any, start: int) -> Any:
        return np.array([values[start + n] for n in range(_HALVES_PER_LOAD)], np.float32)

else:
    from llvmlite import ir  # type: ignore[import-untyped]
    from numba.cuda.extending import intrinsic

    @intrinsic
    def as_pointer(typing: Any, address: Any, element: Any) -> Any:
        """Return `address` as a global-memory pointer to `element`, a Numba type such as `uint8`."""
        result = types.CPointer(element.instance_type)

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            generic = context.get_value_type(result)
            in_global = builder.inttoptr(arguments[0], generic.pointee.as_pointer(addrspace=1))
            return builder.addrspacecast(in_global, generic)

        return result(types.int64, element), generate_code

    @intrinsic
    def load_halves(typing: Any, values: Any, start: Any) -> Any:
        """Return `values[start : start + 8]` as float32, in one load. `values` is flat float16, 16-byte aligned
        there.
        """
        result = types.UniTuple(types.float32, _HALVES_PER_LOAD)

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = context.make_array(values)(context, builder, arguments[0]).data
            # A vector of eight halves would be split into two loads.
            word = ir.IntType(32)
            first = builder.bitcast(builder.gep(data, [arguments[1]]), ir.VectorType(word, 4).as_pointer())
            loaded = builder.load(first, align=16)
            words = [builder.extract_element(loaded, word(n)) for n in range(4)]
            shifted = [builder.lshr(pair, word(bits)) for pair in words for bits in (0, 16)]
            halves = [builder.trunc(value, ir.IntType(16)) for value in shifted]
            floats = [context.cast(builder, half, values.dtype, types.float32) for half in halves]
            return context.make_tuple(builder, result, floats)

        return result(values, types.int64), generate_code
