"""The Hopper instructions that the kernel is made of.

The DSL's own MMA and copy atoms fix their shapes at compile time, while this kernel picks a WGMMA
width and a number of TMA boxes for each tile. Shared addresses are 32-bit integers.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

from gemmtune.core.dtypes import E4M3

_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f", Boolean: "b"}
_DESCRIPTOR_HIGH = 1 << 30 | 1024 >> 4  # the 128-byte swizzle, and the bytes in 8 lines
PTX_TYPES = {"bfloat16": "bf16", "float16": "f16"}


def asm(
    text: str, *inputs: Any, results: Sequence[Any] = (), tied: int = 0, pure: bool = False
) -> Any:
    """Inline PTX. `$n` counts the results, then the inputs; the last `tied` inputs are in place."""
    values = [Int32(value) if isinstance(value, int) else value for value in inputs]
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results]
    constraints += [_CONSTRAINTS[type(value)] for value in values[: len(values) - tied]]
    constraints += map(str, range(tied))
    types = [kind.mlir_type for kind in results]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    output = llvm.inline_asm(
        packed,
        [value.ir_value() for value in values],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
    )
    if len(results) <= 1:
        return results[0](output) if results else None
    return [kind(llvm.extractvalue(types[i], output, [i])) for i, kind in enumerate(results)]


def _operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def address_of(tensor_map: Any) -> Int64:
    wide = ir.IntegerType.get_signless(64)
    return Int64(llvm.ptrtoint(wide, tensor_map.get_ptr().ir_value()))


# Barriers


def init_barrier(barrier: Int32, arrivals: int) -> None:
    asm(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier)


def wait(barrier: Int32, parity: Int32) -> None:
    """Wait until the phase of this parity is over. On a new barrier, parity 1 passes at once."""
    asm(
        "{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1;"
        " @!over bra AGAIN; }",
        barrier,
        parity,
    )


def arrive(barrier: Int32, when: Boolean) -> None:
    asm("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", barrier, when)


def arrive_in_cluster(barrier: Int32, when: Boolean) -> None:
    asm("@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];", barrier, when)


def arrive_expecting(barrier: Int32, size_bytes: Int32 | int) -> None:
    asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, size_bytes)


def in_block(address: Int32, rank: Int32) -> Int32:
    """The same place in the shared memory of the cluster's block `rank`."""
    return asm("mapa.shared::cluster.u32 $0, $1, $2;", address, rank, results=[Int32], pure=True)


def sync_warpgroup(warpgroup: Int32) -> None:
    asm("bar.sync $0, 128;", warpgroup + 1)


def any_in_warpgroup(condition: Boolean, warpgroup: Int32) -> Boolean:
    """`sync_warpgroup`, which also tells whether the condition holds in any thread."""
    return asm("bar.red.or.pred $0, $1, 128, $2;", warpgroup + 1, condition, results=[Boolean])


def sync_cluster() -> None:
    asm("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


def wait_for_last_kernel() -> None:
    """Wait until the stream's previous kernel has ended, and its writes can be seen."""
    asm("griddepcontrol.wait;")


def let_next_kernel_start() -> None:
    """Call this only after that wait, so that a kernel never overlaps more than its predecessor."""
    asm("griddepcontrol.launch_dependents;")


# Shared and global memory


def load_words(address: Int32) -> list[Int32]:
    return asm(f"ld.volatile.shared.v4.b32 {_operands(0, 4)}, [$4];", address, results=[Int32] * 4)


def load_word(address: Int32) -> Int32:
    return asm("ld.volatile.shared.b32 $0, [$1];", address, results=[Int32])


def load_byte(address: Int32) -> Int32:
    return asm("ld.volatile.shared.u8 $0, [$1];", address, results=[Int32])


def store_byte(address: Int32, byte: Int32, when: Boolean) -> None:
    asm("@$2 st.shared.u8 [$0], $1;", address, byte, when)


def store_words(address: Int32, words: Sequence[Int32]) -> None:
    asm(f"st.shared.v4.b32 [$0], {_operands(1, 4)};", address, *words)


def load_floats(address: Int32, count: int) -> list[Float32]:
    """Load one fp32 value, or two neighbours, from shared memory."""
    if count == 1:
        return [asm("ld.volatile.shared.f32 $0, [$1];", address, results=[Float32])]
    return asm("ld.volatile.shared.v2.f32 {$0, $1}, [$2];", address, results=[Float32] * 2)


def post_words(address: Int32, words: Sequence[Int32], barrier: Int32) -> None:
    """Store in this block's shared memory, then arrive."""
    for i in range(0, len(words), 4):
        store_words(address + 4 * i, words[i : i + 4])
    asm("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)


def post_words_in_cluster(address: Int32, words: Sequence[Int32], barrier: Int32) -> None:
    """Store words in another block's shared memory, which completes its barrier."""
    asm("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [$0], $1;", barrier, 4 * len(words))
    store = "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
    for i in range(0, len(words), 4):
        asm(f"{store} [$0], {_operands(2, 4)}, [$1];", address + 4 * i, barrier, *words[i : i + 4])


def load_global(address: Int64, when: Boolean, bits: int = 32) -> Int32:
    """Load from memory that the kernel never writes, or give zero where `when` is false."""
    text = f"mov.b32 $0, 0; @$2 ld.global.nc.u{bits} $0, [$1];"
    return asm(text, address, when, results=[Int32], pure=True)


def load_after_wait(address: Int64, when: Boolean, bits: int = 32) -> Int32:
    """`load_global` for an address that is known at launch, and so could be read too soon.

    A compiler may move a read-only load above `wait_for_last_kernel`, but not this one.
    """
    return asm(f"mov.b32 $0, 0; @$2 ld.global.u{bits} $0, [$1];", address, when, results=[Int32])


def store_global(address: Int64, word: Int32, when: Boolean, bits: int) -> None:
    asm(f"@$2 st.global.u{bits} [$0], $1;", address, word, when)


def store_shared(address: Int32, words: Sequence[Int32], bits: int) -> None:
    """Store the low `bits` of one word, or of each of two, in shared memory."""
    shape, sources = (".v2", _operands(1, 2)) if len(words) == 2 else ("", "$1")
    asm(f"st.shared{shape}.u{bits} [$0], {sources};", address, *words)


def copy_or_zero(address: Int32, source: Int64, zero: Boolean, when: Boolean) -> None:
    """Start to copy 16 bytes into shared memory, or to write zeros there."""
    asm("@$3 cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;", address, source, zero, when)


def copy_word_or_zero(address: Int32, source: Int64, zero: Boolean, when: Boolean) -> None:
    """Start to copy 4 bytes into shared memory, through L1, or to write zeros there."""
    asm("@$3 cp.async.ca.shared.global [$0], [$1], 4, $2;", address, source, zero, when)


def publish_word(address: Int32, word: Int32, when: Boolean) -> None:
    """Store a word in shared memory, ahead of this thread's next `arrive_after_copies`."""
    asm("@$2 st.shared.u32 [$0], $1; fence.acq_rel.cta;", address, word, when)


def arrive_after_copies(barrier: Int32) -> None:
    asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)


def wait_for_copies() -> None:
    asm("cp.async.wait_all;")


def prefetch(address: Int64, when: Boolean, cache: str = "L2") -> None:
    asm(f"@$1 prefetch.global.{cache} [$0];", address, when)


def fetch_and_increment(address: Int64, when: Boolean) -> Int32:
    text = "mov.b32 $0, 0; @$2 atom.relaxed.gpu.global.add.u32 $0, [$1], 1;"
    return asm(text, address, when, results=[Int32])


def cache_policy(streaming: Boolean) -> Int64:
    """An L2 policy. Streaming data is evicted first, so it displaces little else."""
    make = "createpolicy.fractional.L2::evict_{}.b64 $0, 1.0;"
    text = f"{make.format('normal')} @$1 {make.format('first')}"
    return asm(text, streaming, results=[Int64], pure=True)


def store_matrices(address: Int32, pairs: Sequence[Int32], transposed: bool) -> None:
    """Store four 8 x 8 matrices. Each lane gives the address of one row."""
    shape = "m8n8.x4.trans" if transposed else "m8n8.x4"
    asm(f"stmatrix.sync.aligned.{shape}.shared.b16 [$0], {_operands(1, 4)};", address, *pairs)


def load_matrices(address: Int32, transposed: bool) -> list[Int32]:
    shape = "m8n8.x4.trans" if transposed else "m8n8.x4"
    text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {_operands(0, 4)}, [$4];"
    return asm(text, address, results=[Int32] * 4)


# TMA. Coordinates are innermost first.


def prefetch_tensor_map(tensor_map: Int64) -> None:
    asm("prefetch.tensormap [$0];", tensor_map)


def load_box(
    address: Int32, tensor_map: Int64, at: Sequence[Any], barrier: Int32, policy: Int64, blocks: int
) -> None:
    """Load a box by TMA into the cluster's first `blocks` blocks, or this one if that is 1."""
    copy = f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"[$0], [$1, {_operands(4, len(at))}], [$2]"
    if blocks == 1:
        text = f"{copy}.L2::cache_hint {operands}, $3;"
    else:
        text = f"{{ .reg .b16 to; mov.b16 to, {(1 << blocks) - 1}; "
        text += f"{copy}.multicast::cluster.L2::cache_hint {operands}, to, $3; }}"
    asm(text, address, tensor_map, barrier, policy, *at)


def store_box(address: Int32, tensor_map: Int64, at: Sequence[Any], policy: Int64) -> None:
    copy = f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.bulk_group.L2::cache_hint"
    asm(f"{copy} [$1, {_operands(3, len(at))}], [$0], $2;", address, tensor_map, policy, *at)


def fence_thread_writes() -> None:
    """Make the threads' writes to shared memory visible to TMA and WGMMA."""
    asm("fence.proxy.async.shared::cta;")


def commit_stores() -> None:
    asm("cp.async.bulk.commit_group;")


def wait_for_store_reads(pending: int) -> None:
    asm(f"cp.async.bulk.wait_group.read {pending};")


# WGMMA


def wgmma(
    acc: Sequence[Float32],
    descriptors: tuple[Int32, Int32],
    k_major: tuple[bool, bool],
    accumulate: Boolean,
    dtype: str,
) -> list[Float32]:
    """One 64 x (2 * len(acc)) product over 32 bytes of K. `descriptors` are the low words."""
    count, high = len(acc), _DESCRIPTOR_HIGH
    if dtype == E4M3:
        depth, kind, transposed = 32, "e4m3", ""
    else:
        depth, kind = 16, PTX_TYPES[dtype]
        transposed = "".join(f", {int(not major)}" for major in k_major)
    text = (
        f"{{ .reg .b64 tall, wide; mov.b64 tall, {{${count}, {high}}};"
        f" mov.b64 wide, {{${count + 1}, {high}}};"
        f" wgmma.mma_async.sync.aligned.m64n{2 * count}k{depth}.f32.{kind}.{kind}"
        f" {_operands(0, count)}, tall, wide, ${count + 2}, 1, 1{transposed}; }}"
    )
    return asm(text, *descriptors, accumulate, *acc, results=[Float32] * count, tied=count)


def wgmma_from_registers(
    acc: Sequence[Float32], tall: Sequence[Int32], descriptor: Int32, accumulate: Boolean
) -> list[Float32]:
    """`wgmma` in bfloat16, with the tall operand in registers and a K-major wide one."""
    count = len(acc)
    text = (
        f"{{ .reg .b64 wide; mov.b64 wide, {{${count + 4}, {_DESCRIPTOR_HIGH}}};"
        f" wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.bf16.bf16"
        f" {_operands(0, count)}, {_operands(count, 4)}, wide, ${count + 5}, 1, 1, 0; }}"
    )
    return asm(text, *tall, descriptor, accumulate, *acc, results=[Float32] * count, tied=count)


def unset(count: int) -> list[Float32]:
    """Registers for a WGMMA that does not accumulate, and so never reads them."""
    return [Float32(llvm.mlir_undef(Float32.mlir_type)) for _ in range(count)]


def wgmma_fence() -> None:
    asm("wgmma.fence.sync.aligned;")


def wgmma_commit() -> None:
    asm("wgmma.commit_group.sync.aligned;")


def wgmma_wait(pending: int) -> None:
    asm(f"wgmma.wait_group.sync.aligned {pending};")


def fma(x: Float32, y: Float32, z: Float32) -> Float32:
    return asm("fma.rn.f32 $0, $1, $2, $3;", x, y, z, results=[Float32], pure=True)


def pin(values: Sequence[Any]) -> list[Any]:
    """The same values, which the compiler may not use before this point."""
    return asm("", *values, results=[type(value) for value in values], tied=len(values))
