"""The native half of `thread_pool`: it runs a program's steps, and hands their tasks to workers.

Each concurrent run owns one job slot, which the workers scan for tasks. The caller takes tasks from
the front and workers from the back, so that a core tends to get the same part of an image in each
layer, and finds it in its own cache.

A run may have a stop flag, which is a word that another thread sets once. It is read before each
task. After a skipped task no other task starts, because a step trusts what earlier ones wrote.
"""

from packwell_kernels.codegen.numba_support import (
    FLUSH_DENORMALS,
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_swap,
    call,
    float_mode,
    libc,
    load_word,
    native_entry,
    native_helper,
    pause,
    set_float_mode,
    stack_words,
    store_word,
)
from packwell_kernels.runtime.program import (
    ABSOLUTE,
    CACHE_LINE,
    JOB,
    KERNEL,
    LOCATIONS,
    LOOP,
    MAX_OPERANDS,
    OPERAND_COUNT,
    ROW_WORDS,
    SHARED,
    TASKS,
)

# Byte offsets in the pool's state. With every job slot taken, a further caller works alone.
_THREADS, _CLOSED, _SLEEPERS, _SEMAPHORE, _RUNS, _FIRST_JOB_SLOT = 0, 8, 16, 64, 120, 128
_JOB_SLOTS, _JOB_SLOT_BYTES = 8, 128
STATE_BYTES = _FIRST_JOB_SLOT + _JOB_SLOTS * _JOB_SLOT_BYTES

# Byte offsets in a job slot. _UNCLAIMED holds the first free task, and above it their end.
_TAKEN, _UNCLAIMED, _STEP, _OPERANDS, _SCRATCH, _SCRATCH_BYTES = 0, 8, 16, 24, 32, 40
_STOP_FLAG, _FINISHED = 48, 64
_END = 1 << 32

_ROW_BYTES = 8 * ROW_WORDS

# A few hundred microseconds: it bridges the steps of a model, and an idle pool still sleeps.
_SPINS = 8192
_SPINS_PER_YIELD = 256

DONE, NO_MEMORY, STOPPED = 0, 1, 2
NO_STOP_FLAG = 0  # in place of a stop flag's address

_allocate, _free, _yield = libc("malloc"), libc("free"), libc("sched_yield")
_new_semaphore, _wait, _post = libc("sem_init"), libc("sem_wait"), libc("sem_post")


@native_helper
def _is_stopped(stop_flag: int) -> bool:
    return stop_flag != NO_STOP_FLAG and atomic_load(stop_flag) != 0


@native_helper
def _spin_wait(spins: int) -> None:
    pause()
    if spins % _SPINS_PER_YIELD == 0:
        _yield()  # the thread that we wait for may need this core


@native_helper
def _wake_workers(state: int) -> None:
    if atomic_load(state + _SLEEPERS):
        for _ in range(atomic_swap(state + _SLEEPERS, 0)):
            _post(state + _SEMAPHORE)


@native_helper
def _sleep(state: int) -> None:
    atomic_add(state + _SLEEPERS, 1)
    # Whoever posted a step just before that line saw no sleeper, so look once more.
    needed = atomic_load(state + _CLOSED)
    for job_slot in range(state + _FIRST_JOB_SLOT, state + STATE_BYTES, _JOB_SLOT_BYTES):
        unclaimed = atomic_load(job_slot + _UNCLAIMED)
        needed |= unclaimed & (_END - 1) < unclaimed >> 32
    if needed:
        _wake_workers(state)
    _wait(state + _SEMAPHORE)


@native_helper
def _take_tasks(job_slot: int, thread: int) -> int:
    """Run unclaimed tasks of the slot's step until none is left, and return how many ran."""
    count = 0
    while True:
        unclaimed = atomic_load(job_slot + _UNCLAIMED)
        first, end = unclaimed & (_END - 1), unclaimed >> 32
        if first >= end:
            break
        if atomic_replace(job_slot + _UNCLAIMED, unclaimed, unclaimed + (-_END if thread else 1)):
            # The step cannot change until this task is reported, so only now is it safe to read.
            step, operands = load_word(job_slot + _STEP, 0), load_word(job_slot + _OPERANDS, 0)
            scratch = load_word(job_slot + _SCRATCH, 0) + thread * load_word(
                job_slot + _SCRATCH_BYTES, 0
            )
            index = end - 1 if thread else first
            if not _is_stopped(load_word(job_slot + _STOP_FLAG, 0)):
                call(load_word(step, KERNEL), load_word(step, JOB), operands, index, scratch)
            count += 1
    if count:
        atomic_add(job_slot + _FINISHED, count)
    return count


@native_helper
def _run_in_parallel(state: int, job_slot: int, step: int) -> None:
    """Publish a step in the job slot, help to run it, and wait until all its tasks are done."""
    tasks = load_word(step, TASKS)
    store_word(job_slot + _STEP, 0, step)
    store_word(job_slot + _FINISHED, 0, 0)
    atomic_swap(job_slot + _UNCLAIMED, tasks * _END)
    _wake_workers(state)
    _take_tasks(job_slot, 0)
    spins = 0
    while atomic_load(job_slot + _FINISHED) < tasks:
        spins += 1
        _spin_wait(spins)


@native_helper
def _claim_job_slot(
    state: int, operands: int, scratch: int, scratch_bytes: int, stop_flag: int
) -> int:
    for job_slot in range(state + _FIRST_JOB_SLOT, state + STATE_BYTES, _JOB_SLOT_BYTES):
        if atomic_replace(job_slot + _TAKEN, 0, 1):
            store_word(job_slot + _OPERANDS, 0, operands)
            store_word(job_slot + _SCRATCH, 0, scratch)
            store_word(job_slot + _SCRATCH_BYTES, 0, scratch_bytes)
            store_word(job_slot + _STOP_FLAG, 0, stop_flag)
            return job_slot
    return 0


@native_helper
def _locate_operands(step: int, bases: int, operands: int) -> None:
    for operand in range(load_word(step, OPERAND_COUNT)):
        slot = load_word(step, LOCATIONS + 2 * operand)
        base = 0 if slot == ABSOLUTE else load_word(bases, slot)
        store_word(operands, operand, base + load_word(step, LOCATIONS + 2 * operand + 1))


@native_helper
def _run_step(
    state: int, job_slot: int, step: int, operands: int, scratch: int, size: int, stop_flag: int
) -> int:
    """Run a step's tasks. Return the run's job slot, which its first shared step claims."""
    tasks = load_word(step, TASKS)
    # With a run for each thread, a worker could only help one by taking another's core.
    shared = load_word(state + _THREADS, 0) > atomic_load(state + _RUNS)
    # A job slot counts tasks in 32 bits.
    shared = shared and load_word(step, SHARED) != 0 and 1 < tasks < _END // 2
    if shared and not job_slot:
        job_slot = _claim_job_slot(state, operands, scratch, size, stop_flag)
    if shared and job_slot:
        _run_in_parallel(state, job_slot, step)
    else:
        for index in range(tasks):
            if _is_stopped(stop_flag):
                break
            call(load_word(step, KERNEL), load_word(step, JOB), operands, index, scratch)
    return job_slot


@native_entry
def run(state: int, table: int, steps: int, bases: int, scratch_bytes: int, stop_flag: int) -> int:
    """Run a program's table on the buffers whose addresses are at `bases`, unless it is stopped."""
    memory = _allocate(load_word(state + _THREADS, 0) * scratch_bytes + CACHE_LINE)
    if not memory:
        return NO_MEMORY
    scratch = (memory + CACHE_LINE - 1) & -CACHE_LINE
    mode = float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    operands = stack_words()
    job_slot, first = 0, table
    atomic_add(state + _RUNS, 1)
    while first < table + steps * _ROW_BYTES and not _is_stopped(stop_flag):
        turns, length, advances = 1, 1, 0
        if load_word(first, KERNEL) == LOOP:
            turns, job = load_word(first, TASKS), load_word(first, JOB)
            first, length, advances = first + _ROW_BYTES, load_word(job, 0), job + 8
        for turn in range(turns):
            if _is_stopped(stop_flag):
                break
            for number in range(length):
                step = first + number * _ROW_BYTES
                _locate_operands(step, bases, operands)
                for operand in range(load_word(step, OPERAND_COUNT) if turn else 0):
                    moved = turn * load_word(advances, number * MAX_OPERANDS + operand)
                    store_word(operands, operand, load_word(operands, operand) + moved)
                job_slot = _run_step(
                    state, job_slot, step, operands, scratch, scratch_bytes, stop_flag
                )
        first += length * _ROW_BYTES
    atomic_add(state + _RUNS, -1)
    if job_slot:
        atomic_swap(job_slot + _TAKEN, 0)
    set_float_mode(mode)
    _free(memory)
    return STOPPED if _is_stopped(stop_flag) else DONE


@native_entry
def worker_loop(state: int, thread: int) -> None:
    """Run tasks from every job slot, sleep when idle, and return once the pool is closed."""
    set_float_mode(float_mode() | FLUSH_DENORMALS)
    spins = 0
    while not atomic_load(state + _CLOSED):
        spins += 1
        for job_slot in range(state + _FIRST_JOB_SLOT, state + STATE_BYTES, _JOB_SLOT_BYTES):
            if _take_tasks(job_slot, thread):
                spins = 0
        _spin_wait(spins + 1)
        if spins == _SPINS:
            _sleep(state)
            spins = 0


@native_entry
def resize(state: int, threads: int) -> None:
    """Set the pool's thread count, initializing a zeroed state. A count of 1 stops the workers."""
    if not atomic_swap(state + _THREADS, threads):
        _new_semaphore(state + _SEMAPHORE, 0, 0)
    if threads == 1:
        atomic_swap(state + _CLOSED, 1)
        _wake_workers(state)
