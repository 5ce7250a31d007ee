"""The native half of the thread pool: how callers post steps and workers take their tasks.

A run takes a desk on the pool's board and posts its steps there, one after another. The caller
takes tasks from the front and workers from the back, so that a core tends to get the same part
of an image in each layer, and finds it in its own cache.
"""

from packwell_kernels.codegen.numba_support import (
    FLUSH_DENORMALS,
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_swap,
    call,
    entry,
    float_mode,
    helper,
    libc,
    pause,
    peek,
    poke,
    set_float_mode,
    stack_words,
)
from packwell_kernels.runtime.program import (
    CACHE_LINE,
    JOB,
    KERNEL,
    OPERAND_COUNT,
    PLACES,
    ROW_WORDS,
    SHARED,
    TASKS,
)

# Byte offsets in the board. With every desk taken the cores are busy, and a caller works alone.
_THREADS, _CLOSED, _SLEEPERS, _SEMAPHORE, _FIRST_DESK = 0, 8, 16, 64, 128
_DESKS, _DESK_BYTES = 8, 128
BOARD_BYTES = _FIRST_DESK + _DESKS * _DESK_BYTES

# Byte offsets in a desk. _UNCLAIMED holds the first free task, and above it the end of them.
_TAKEN, _UNCLAIMED, _STEP, _OPERANDS, _SCRATCH, _SCRATCH_BYTES, _FINISHED = 0, 8, 16, 24, 32, 40, 64
_END = 1 << 32

# A few hundred microseconds: it bridges the steps of a model, and an idle pool still sleeps.
_SPINS = 8192
_SPINS_PER_YIELD = 256

DONE, NO_MEMORY = 0, 1

_allocate, _free, _yield = libc("malloc"), libc("free"), libc("sched_yield")
_new_semaphore, _wait, _post = libc("sem_init"), libc("sem_wait"), libc("sem_post")


@helper
def _relax(spins: int) -> None:
    pause()
    if spins % _SPINS_PER_YIELD == 0:
        _yield()  # the thread that we wait for may need this core


@helper
def _wake_workers(board: int) -> None:
    if atomic_load(board + _SLEEPERS):
        for _ in range(atomic_swap(board + _SLEEPERS, 0)):
            _post(board + _SEMAPHORE)


@helper
def _sleep(board: int) -> None:
    atomic_add(board + _SLEEPERS, 1)
    # Whoever posted a step just before that line saw no sleeper, so look once more.
    needed = atomic_load(board + _CLOSED)
    for desk in range(board + _FIRST_DESK, board + BOARD_BYTES, _DESK_BYTES):
        unclaimed = atomic_load(desk + _UNCLAIMED)
        needed |= unclaimed & (_END - 1) < unclaimed >> 32
    if needed:
        _wake_workers(board)
    _wait(board + _SEMAPHORE)


@helper
def _take_tasks(desk: int, thread: int) -> int:
    """Run tasks of the posted step until none is free, and count them."""
    count = 0
    while True:
        unclaimed = atomic_load(desk + _UNCLAIMED)
        first, end = unclaimed & (_END - 1), unclaimed >> 32
        if first >= end:
            break
        if atomic_replace(desk + _UNCLAIMED, unclaimed, unclaimed + (-_END if thread else 1)):
            # The step cannot change until this task is reported, so only now is it safe to read.
            step, operands = peek(desk + _STEP, 0), peek(desk + _OPERANDS, 0)
            scratch = peek(desk + _SCRATCH, 0) + thread * peek(desk + _SCRATCH_BYTES, 0)
            index = end - 1 if thread else first
            call(peek(step, KERNEL), peek(step, JOB), operands, index, scratch)
            count += 1
    if count:
        atomic_add(desk + _FINISHED, count)
    return count


@helper
def _share(board: int, desk: int, step: int) -> None:
    tasks = peek(step, TASKS)
    poke(desk + _STEP, 0, step)
    poke(desk + _FINISHED, 0, 0)
    atomic_swap(desk + _UNCLAIMED, tasks * _END)
    _wake_workers(board)
    _take_tasks(desk, 0)
    spins = 0
    while atomic_load(desk + _FINISHED) < tasks:
        spins += 1
        _relax(spins)


@helper
def _take_desk(board: int, operands: int, scratch: int, scratch_bytes: int) -> int:
    for desk in range(board + _FIRST_DESK, board + BOARD_BYTES, _DESK_BYTES):
        if atomic_replace(desk + _TAKEN, 0, 1):
            poke(desk + _OPERANDS, 0, operands)
            poke(desk + _SCRATCH, 0, scratch)
            poke(desk + _SCRATCH_BYTES, 0, scratch_bytes)
            return desk
    return 0


@entry
def run(board: int, table: int, steps: int, bases: int, scratch_bytes: int) -> int:
    """Run a program's table on the buffers whose addresses are at `bases`."""
    threads = peek(board + _THREADS, 0)
    memory = _allocate(threads * scratch_bytes + CACHE_LINE)
    if not memory:
        return NO_MEMORY
    scratch = (memory + CACHE_LINE - 1) & -CACHE_LINE
    mode = float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    operands = stack_words()
    desk = 0
    for step in range(table, table + steps * ROW_WORDS * 8, ROW_WORDS * 8):
        for operand in range(peek(step, OPERAND_COUNT)):
            place = PLACES + 2 * operand
            poke(operands, operand, peek(bases, peek(step, place)) + peek(step, place + 1))
        shared = threads > 1 and peek(step, SHARED) != 0
        if shared and not desk:
            desk = _take_desk(board, operands, scratch, scratch_bytes)
        if shared and desk:
            _share(board, desk, step)
        else:
            for index in range(peek(step, TASKS)):
                call(peek(step, KERNEL), peek(step, JOB), operands, index, scratch)
    if desk:
        atomic_swap(desk + _TAKEN, 0)
    set_float_mode(mode)
    _free(memory)
    return DONE


@entry
def work(board: int, thread: int) -> None:
    """The life of a worker: help at every desk, sleep when idle, and return once closed."""
    set_float_mode(float_mode() | FLUSH_DENORMALS)
    spins = 0
    while not atomic_load(board + _CLOSED):
        spins += 1
        for desk in range(board + _FIRST_DESK, board + BOARD_BYTES, _DESK_BYTES):
            if _take_tasks(desk, thread):
                spins = 0
        _relax(spins + 1)
        if spins == _SPINS:
            _sleep(board)
            spins = 0


@entry
def resize(board: int, threads: int) -> None:
    """Open a zeroed board for so many threads. With one thread, its workers return."""
    if not atomic_swap(board + _THREADS, threads):
        _new_semaphore(board + _SEMAPHORE, 0, 0)
    if threads == 1:
        atomic_swap(board + _CLOSED, 1)
        _wake_workers(board)
