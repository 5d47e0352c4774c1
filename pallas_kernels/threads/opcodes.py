"""The instruction set of the kernels, named by what each instruction does.

A word is 32 bits. It may hold four bytes or two 16-bit floats, with the first one in its lowest bits.
"""

from enum import Enum, auto

THREADS = 128  # of a thread block
WARP = 32  # threads
WARPS = THREADS // WARP  # of a thread block


class Opcode(Enum):
    """The comments give the operands, and in brackets any constants that are part of the instruction."""

    THREAD_INDEX = auto()  # the thread's index in its block
    BLOCK_INDEX = auto()  # the block's index in the grid
    BARRIER = auto()  # waits for the whole block, whose stores to shared memory can then be read

    FMA = auto()  # a * b + c, rounded once
    EXP2 = auto()  # an approximation that flushes subnormal numbers to zero
    RECIPROCAL = auto()  # likewise
    MAXIMUM = auto()  # of two floats; a NaN is ignored
    POPCOUNT = auto()  # the number of bits that are set
    ROUND_TO_INT = auto()  # to the nearest, with ties to even; a NaN gives 0
    DOT_BYTES = auto()  # four unsigned bytes times four signed bytes, added to a third word
    PERMUTE_BYTES = auto()  # low, high, selector: each of the selector's four low nibbles picks one of eight bytes

    TO_F16 = auto()  # the nearest F16, in the low half of a word
    FROM_F16 = auto()  # [half] one half of a word, as F32
    PACK_F16 = auto()  # two floats, each rounded to F16
    PACK_BF16 = auto()  # likewise to BF16

    SHUFFLE = auto()  # value, lane: the value of that lane of the warp
    SHUFFLE_XOR = auto()  # [distance] the value of the lane whose index is this one's, exclusive-or the distance
    MMA = auto()  # [row tiles, runs, type] a, b, c: c + a @ b on the tensor cores, as `tensor_cores` lays it out

    LOAD = auto()  # [size, offset] buffer, index: the `size` bytes that start at `size * index + offset`
    LOAD_ONCE = auto()  # likewise, but past the first-level cache
    LOAD_MATRICES = auto()  # likewise, and the warp shares out what it loads as operands of MMA
    STORE = auto()  # [size, offset] buffer, index, words


MEMORY_ACCESSES = frozenset({Opcode.LOAD, Opcode.LOAD_ONCE, Opcode.LOAD_MATRICES, Opcode.STORE})
# Every thread of the warp must reach these, and every thread of the block must reach a barrier.
COLLECTIVES = frozenset({Opcode.BARRIER, Opcode.SHUFFLE, Opcode.SHUFFLE_XOR, Opcode.MMA, Opcode.LOAD_MATRICES})
