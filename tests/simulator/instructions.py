"""Lines of PTX with the results that the ISA defines for them, computed in Python.

As a program this checks them on the first GPU, so on a real one it shows whether the definitions were read rightly.
"""

import functools
import operator
import sys
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from tests.simulator.driver import BLOCK, Driver

THREADS = 16 * BLOCK
LANE = np.arange(THREADS) % 32
RANDOM = np.random.default_rng(0)


class Case(NamedTuple):
    body: str
    inputs: list[np.ndarray]
    expected: list[np.ndarray]


def integers(dtype=np.uint32):
    """Returns random integers, of which a quarter are at the edges of their range."""
    limits = np.iinfo(dtype)
    values = RANDOM.integers(limits.min, limits.max, THREADS, dtype, endpoint=True)
    edges = np.array([0, 1, limits.min, limits.max], dtype)
    return np.where(RANDOM.random(THREADS) < 0.25, RANDOM.choice(edges, THREADS), values)


def below(limit):
    return RANDOM.integers(limit, size=THREADS, dtype=np.uint32)


def floats(dtype=np.float32, exponents=(-30, 20), special=True):
    values = RANDOM.standard_normal(THREADS) * 2.0 ** RANDOM.integers(*exponents, THREADS)
    if special:
        edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, 1.5, 2.5, 65520.0, 1 + 2**-11, 1 + 3 * 2**-8, 2**-25, 1e-40]
        values = np.where(RANDOM.random(THREADS) < 0.25, RANDOM.choice(edges, THREADS), values)
    return values.astype(dtype)


def each(opcode, function, dtype, *inputs):
    """Returns the case of one instruction, whose result `function` computes from one thread's Python numbers."""
    results = [function(*values) for values in zip(*(array.tolist() for array in inputs), strict=True)]
    if np.dtype(dtype).kind in "iu":
        results = np.array([result % (1 << 64) for result in results], np.uint64)
    return whole(opcode, np.array(results).astype(dtype), *inputs)


def whole(opcode, expected, *inputs):
    operands = ", ".join(f"i{i}" for i in range(len(inputs)))
    return Case(f"{opcode} o0, {operands};", list(inputs), [expected])


def packed(*parts):
    """Packs arrays of small elements into words, the first one lowest."""
    return np.stack(parts, axis=1).view(np.uint32).ravel()


def signed(value, bits):
    value %= 1 << bits
    return value - (value >> (bits - 1) << bits)


def field(a, position, length, is_signed):
    bits = [a >> min(position + i, 31) & 1 if is_signed or position + i < 32 else 0 for i in range(length)]
    fill = bits[-1] if is_signed and bits else 0
    return sum(bit << i for i, bit in enumerate((bits + [fill] * 32)[:32]))


def insert(a, b, position, length):
    for i in range(min(length, 32 - position)):
        b = b & ~(1 << position + i) | (a >> i & 1) << position + i
    return b


def permute(a, b, selector):
    source = (a | b << 32).to_bytes(8, "little")
    nibbles = [selector >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(bytes(255 * (source[n & 7] >> 7) if n & 8 else source[n] for n in nibbles), "little")


def dot_bytes(a, b, c):
    return c + sum((a >> shift & 255) * signed(b >> shift, 8) for shift in range(0, 32, 8))


def integer_cases():
    a = integers()
    b = integers()
    c = integers()
    s = integers(np.int32)
    divisors = integers(np.int32) >> below(30).astype(np.int32) & ~1 | 2
    yield each("mul.hi.s32", lambda x, y: x * y >> 32, np.int32, s, integers(np.int32))
    yield each("mul.hi.u64", lambda x, y: x * y >> 64, np.uint64, integers(np.uint64), integers(np.uint64))
    yield each("mul.wide.s16", operator.mul, np.int32, integers(np.int16), integers(np.int16))
    yield each("mad.wide.s32", lambda x, y, z: x * y + z, np.int64, s, integers(np.int32), integers(np.int64))
    yield each("div.s32", lambda x, y: int(Fraction(x, y)), np.int32, s, divisors)
    yield each("rem.s32", lambda x, y: x - y * int(Fraction(x, y)), np.int32, s, divisors)
    yield each("shl.b32", operator.lshift, np.uint32, a, below(70))
    yield each("shr.s32", operator.rshift, np.int32, s, below(70))
    yield each("shr.u64", operator.rshift, np.uint64, integers(np.uint64), below(70))
    yield each("shr.s16", operator.rshift, np.int16, integers(np.int16), below(20))
    yield each("shf.l.wrap.b32", lambda x, y, n: (y << 32 | x) << n % 32 >> 32, np.uint32, a, b, below(70))
    yield each("shf.r.clamp.b32", lambda x, y, n: (y << 32 | x) >> min(n, 32), np.uint32, a, b, below(70))
    yield each("bfe.u32", functools.partial(field, is_signed=False), np.uint32, a, below(40), below(40))
    yield each("bfe.s32", functools.partial(field, is_signed=True), np.uint32, a, below(40), below(40))
    yield each("bfi.b32", insert, np.uint32, a, b, below(40), below(40))
    yield each("prmt.b32", permute, np.uint32, a, b, c)
    yield each("dp4a.u32.s32", dot_bytes, np.int32, a, b, c)
    yield each("popc.b32", int.bit_count, np.uint32, a)
    yield each("clz.b32", lambda x: 32 - x.bit_length(), np.uint32, a >> below(32))
    yield each("brev.b32", lambda x: int(f"{x:032b}"[::-1], 2), np.uint32, a)
    yield each("cvt.s32.s8", lambda x: signed(x, 8), np.int32, a)
    yield each("cvt.s64.s32", int, np.int64, s)
    yield each("cvt.u16.u64", int, np.uint16, integers(np.uint64))
    yield Case("lop3.b32 o0, i0, i1, i2, 0x6A;", [a, b, c], [a & b ^ c])
    yield Case("lop3.b32 o0, i0, i1, i2, 0xCA;", [a, b, c], [a & b | ~a & c])
    total = (a + (b.astype(np.uint64) << 32) + c).view(np.uint32)
    yield Case("add.cc.u32 o0, i0, i2; addc.u32 o1, i1, 0;", [a, b, c], [total[::2], total[1::2]])
    yield Case("mov.b64 w, {i0, i1}; mov.b64 {o1, o0}, w;", [a, b], [b, a])


def nearest_half(exact):
    """Rounds a fraction to F16, with ties to even."""
    step = Fraction(1, 1 << 24)
    while abs(exact) >= 2048 * step:
        step *= 2
    return float(round(exact / step) * step)


def round_down(exact):
    nearest = np.float32(float(exact))
    return nearest if Fraction(float(nearest)) <= exact else np.nextafter(nearest, np.float32(-np.inf))


def exact_fma(a, b, c):
    return Fraction(a) * Fraction(b) + Fraction(c)


def float_cases():
    a = floats()
    b = floats()
    every_half = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    yield whole("cvt.f32.f16", every_half.astype(np.float32), every_half)
    yield whole("cvt.rn.f16.f32", a.astype(np.float16), a)
    yield whole("cvt.rn.bf16.f32", a.astype(bfloat16), a)
    finite = [floats(special=False) for _ in range(3)]
    yield whole("cvt.rn.f16x2.f32", packed(finite[1].astype(np.float16), finite[0].astype(np.float16)), *finite[:2])
    large = floats(exponents=(-2, 36))
    for rounding, function in (("rni", np.rint), ("rzi", np.trunc), ("rmi", np.floor)):
        clamped = np.clip(np.nan_to_num(function(large.astype(np.float64))), -(2**31), 2**31 - 1)
        yield whole(f"cvt.{rounding}.s32.f32", clamped.astype(np.int32), large)
    yield whole("cvt.sat.f32.f32", np.clip(np.nan_to_num(a), 0, 1) + 0, a)
    yield whole("div.rn.f32", a / b, a, b)
    yield whole("mul.rn.f32", a * b, a, b)
    flushed = np.where(np.abs(a) < 2.0**-126, 0 * a, a)
    yield whole("add.rn.ftz.f32", flushed + flushed, a, a)
    yield whole("max.f32", np.fmax(a, finite[0]), a, finite[0])
    yield whole("max.NaN.f32", np.maximum(a, finite[0]), a, finite[0])
    yield whole("copysign.f32", np.copysign(finite[1], finite[0]), *finite[:2])
    yield each("fma.rm.f32", lambda *values: round_down(exact_fma(*values)), np.float32, *finite)
    # Many of these products lie halfway between two results, and the tiny third operand decides.
    factors = [(below(64) + 33).astype(np.float16) for _ in range(2)]
    tiny = floats(np.float16, (-22, -18), special=False)
    yield each("fma.rn.f16", lambda *values: nearest_half(exact_fma(*values)), np.float16, *factors, tiny)
    halves = [floats(np.float16, (-16, 8), special=False) for _ in range(4)]
    differences = packed(halves[0] - halves[2], halves[1] - halves[3])
    yield whole("sub.rn.f16x2", differences, packed(*halves[:2]), packed(*halves[2:]))
    for relation, holds in (("ne", (a < b) | (a > b)), ("neu", a != b), ("ltu", ~(a >= b)), ("ge", a >= b)):
        body = f"setp.{relation}.f32 p|q, i0, i1; selp.u32 o0, 1, 0, p; selp.u32 o1, 1, 0, q;"
        yield Case(body, [a, b], [holds.astype(np.uint32), (~holds).astype(np.uint32)])


def across_warps(reduce, values):
    return np.repeat(reduce(values.reshape(-1, 32), axis=1), 32).astype(values.dtype)


def warp_cases():
    a = integers()
    lanes = below(32)

    def from_lane(source):
        return a[np.arange(THREADS) - LANE + source]

    yield Case("shfl.sync.idx.b32 o0, i0, i1, 31, -1;", [a, lanes], [from_lane(lanes)])
    yield Case("shfl.sync.idx.b32 o0, i0, 3, 0x181F, -1;", [a], [from_lane(LANE // 8 * 8 + 3)])
    yield Case("shfl.sync.bfly.b32 o0, i0, 5, 31, -1;", [a], [from_lane(LANE ^ 5)])
    yield Case("shfl.sync.up.b32 o0, i0, 3, 0, -1;", [a], [from_lane(np.where(LANE >= 3, LANE - 3, LANE))])
    expected = [from_lane(np.where(LANE < 29, LANE + 3, LANE)), (LANE < 29).astype(np.uint32)]
    yield Case("shfl.sync.down.b32 o0|p, i0, 3, 31, -1; selp.u32 o1, 1, 0, p;", [a], expected)
    ballot = across_warps(np.sum, (lanes < 9).astype(np.uint32) << LANE.astype(np.uint32))
    yield Case("setp.lt.u32 p, i0, 9; vote.sync.ballot.b32 o0, p, -1;", [lanes], [ballot])
    body = "setp.eq.u32 p, i0, 9; vote.sync.all.pred q, !p, -1; selp.u32 o0, 1, 0, q;"
    yield Case(body, [lanes], [across_warps(np.all, (lanes != 9).astype(np.uint32))])
    yield Case("redux.sync.add.u32 o0, i0, -1;", [a], [across_warps(np.sum, a)])
    s = integers(np.int32) >> 1 ^ lanes.view(np.int32)
    yield Case("redux.sync.min.s32 o0, i0, -1;", [s], [across_warps(np.min, s)])
    # Each lane loops its own number of times, in code that lies after the shuffle at which all must meet.
    body = """mov.u32 t0, 0; mov.u32 t1, i0; setp.ne.u32 p, t1, 0; @p bra again;
        meet: shfl.sync.bfly.b32 o0, t0, 1, 31, -1; bra done;
        again: add.u32 t0, t0, t1; sub.u32 t1, t1, 1; setp.ne.u32 p, t1, 0; @p bra again; bra meet;
        done:"""
    yield Case(body, [lanes], [(lanes * (lanes + 1) // 2)[np.arange(THREADS) ^ 1]])
    body = "{ .param .b32 x; .param .b32 y; st.param.b32 [x], i0; call.uni (y), twice, (x); ld.param.b32 o0, [y]; }"
    yield Case(body, [a], [2 * a])


def registers(prefix, first, count):
    return "{" + ", ".join(f"{prefix}{first + i}" for i in range(count)) + "}"


def product_case(m, k, a_type, b_type):
    """The rows and columns are those of the ISA's tables of fragments. All the sums are exact."""
    dtypes = {"f16": np.float16, "bf16": bfloat16, "s8": np.int8, "u8": np.uint8}
    is_float = a_type.endswith("f16")
    per_word = 2 if is_float else 4
    warp = np.arange(THREADS) // 32
    group = LANE >> 2
    member = LANE % 4

    def matrix(dtype, *shape):
        return RANDOM.integers(-128, 128, (THREADS // 32, *shape)).astype(dtype)

    def words(elements):
        return [packed(*elements[i : i + per_word]) for i in range(0, len(elements), per_word)]

    a = matrix(dtypes[a_type], m, k)
    b = matrix(dtypes[b_type], k, 8)
    c = matrix(np.float32 if is_float else np.int32, m, 8)
    d = (a.astype(np.float64) @ b.astype(np.float64) + c).astype(c.dtype)
    of_a = []
    for i in range(m * k // 32):
        row = group + 8 * (i // per_word % 2)
        column = per_word * member + i % per_word + 4 * per_word * (i >= 2 * per_word)
        of_a.append(a[warp, row, column])
    of_b = [b[warp, per_word * member + i % per_word + 4 * per_word * (i >= per_word), group] for i in range(k // 4)]
    places = [(warp, group + 8 * (i >= 2), 2 * member + i % 2) for i in range(m // 4)]
    fragments = [words(of_a), words(of_b), [c[place] for place in places]]
    operands = [registers("o", 0, len(places))]
    inputs = []
    for fragment in fragments:
        operands.append(registers("i", len(inputs), len(fragment)))
        inputs += fragment
    sums = "f32" if is_float else "s32"
    body = f"mma.sync.aligned.m{m}n8k{k}.row.col.{sums}.{a_type}.{b_type}.{sums} {', '.join(operands)};"
    return Case(body, inputs, [d[place] for place in places])


def matrix_cases():
    for k in (8, 16):
        yield product_case(16, k, "f16", "f16")
        yield product_case(16, k, "bf16", "bf16")
    for m, k in ((8, 16), (16, 16), (16, 32)):
        yield product_case(m, k, "s8", "s8")
        yield product_case(m, k, "u8", "s8")
    # Each thread stores one row of eight elements, and then names that row.
    inputs = [integers() for _ in range(4)]
    matrices = np.stack(inputs, axis=1).view(np.uint16).reshape(-1, 4, 8, 8)
    store = "mov.u32 t0, tile; mad.lo.u32 t0, thread, 16, t0; st.shared.v4.b32 [t0], {i0, i1, i2, i3}; bar.sync 0;"
    for count, transposed in ((4, ""), (2, ".trans")):
        loaded = np.ascontiguousarray(matrices.swapaxes(2, 3) if transposed else matrices).view(np.uint32)
        load = f"ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16 {registers('o', 0, count)}, [t0];"
        yield Case(f"{store} {load}", inputs, [loaded[:, i].ravel() for i in range(count)])


def memory_cases():
    a = integers()
    own = "mov.u32 t0, tile; mad.lo.u32 t0, thread, 4, t0;"
    yield Case("ld.global.nc.L1::no_allocate.s8 o0, [at_i0+1];", [a], [a.view(np.int8)[1::4].astype(np.int64)])
    yield Case("prefetch.global.L2 [at_i0]; ld.global.cs.L2::128B.u16 o0, [at_i0+2];", [a], [a >> 16])
    body = f"{own} st.shared.b32 [t0], i0; membar.cta; bar.sync 0; xor.b32 t0, t0, 128; ld.shared.b32 o0, [t0];"
    yield Case(body, [a], [a[np.arange(THREADS) ^ 32]])
    yield Case(f"{own} cvt.u64.u32 w, t0; cvta.shared.u64 w, w; st.b32 [w], i0; ld.shared.b32 o0, [t0];", [a], [a])
    start = "cp.async.ca.shared.global [t0], [at_i0], 4, i1; cp.async.commit_group;"
    second = "cp.async.ca.shared.global [t0+256], [at_i0], 4; cp.async.commit_group;"
    waits = "cp.async.wait_group 1; ld.shared.b32 o0, [t0]; cp.async.wait_all; ld.shared.b32 o1, [t0+256];"
    sizes = 4 * below(2)
    yield Case(f"{own} {start} {second} {waits}", [a, sizes], [np.where(sizes, a, 0), a])
    for update, reduce in (("add.u32", np.sum), ("max.u32", np.max), ("xor.b32", np.bitwise_xor.reduce)):
        body = f"st.shared.b32 [tile], 0; bar.sync 0; red.shared.{update} [tile], i0; bar.sync 0;"
        totals = np.repeat(reduce(a.reshape(-1, BLOCK) >> 1, axis=1), BLOCK).astype(np.uint32)
        yield Case(f"{body} ld.shared.b32 o0, [tile];", [a >> 1], [totals])
    body = "atom.relaxed.gpu.global.cas.b32 o0, [at_i0], 1, 7; fence.acq_rel.gpu; ld.volatile.global.b32 o1, [at_i0];"
    yield Case(body, [a], [a, np.where(a == 1, 7, a)])


def all_cases():
    with np.errstate(all="ignore"):
        return [*integer_cases(), *float_cases(), *warp_cases(), *matrix_cases(), *memory_cases()]


def mismatch(case, found):
    """Describes the first result that differs in any bit, unless both are NaN."""
    for ours, expected in zip(found, case.expected, strict=True):
        bits = f"u{expected.itemsize}"
        expected = np.ascontiguousarray(expected)
        wrong = (ours.view(bits) != expected.view(bits)) & ~((ours != ours) & (expected != expected))
        if wrong.any():
            thread = wrong.argmax()
            operands = [array[thread].item() for array in case.inputs]
            return f"{case.body} gives {ours[thread]} for {operands} in thread {thread}, not {expected[thread]}"
    return None


def check_all(ptxas=False):
    """Returns the number of cases, and a line for each that fails."""
    driver = Driver()
    cases = all_cases()
    failures = []
    for case in cases:
        found = driver.run(case.body, case.inputs, [array.dtype for array in case.expected], ptxas)
        if failure := mismatch(case, found):
            failures.append(failure)
    return len(cases), failures


if __name__ == "__main__":
    count, failures = check_all()
    print(*failures, f"{count - len(failures)} of {count} cases agree", sep="\n")
    sys.exit(1 if failures else 0)
