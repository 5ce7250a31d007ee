"""The account's rules, without a server."""

import contextlib
import random

import pytest

import packwell as pw
from packwell.server.transport.byte_account import (
    ALLOWANCE_BYTES,
    Allowance,
    ByteAccount,
    Reservation,
)

MIB = 1 << 20


def holding(account, tenant, nbytes):
    (reservation := Reservation(account, tenant)).add(nbytes)
    return reservation


def test_a_tenant_leaves_an_eighth_to_the_others():
    account = ByteAccount(64 * MIB)
    held = [holding(account, "greedy", MIB) for _ in range(56)]
    with pytest.raises(pw.Overloaded):
        holding(account, "greedy", MIB)
    held += holding(account, "other", 7 * MIB), holding(account, "greedy", ALLOWANCE_BYTES)
    assert (account.held, account.pace(30, MIB)) == (63 * MIB, (1 << 16, 30))
    for each in held:
        each.close()
    assert account.held == 0


def test_one_request_at_a_time_may_be_larger_than_the_limit():
    account = ByteAccount(64 * MIB)
    vast = holding(account, "a", 200 * MIB)
    holding(account, "a", 40 * MIB)
    with pytest.raises(pw.Overloaded):
        holding(account, "b", 100 * MIB)
    assert account.pace(30, 200 * MIB) == (1 << 16, 2)
    vast.add(-199 * MIB)
    holding(account, "b", 100 * MIB)
    assert account.held == 141 * MIB


def test_a_shortage_asks_more_of_a_transfer_that_holds_more():
    account = ByteAccount(64 * MIB)
    holding(account, "a", 56 * MIB), holding(account, "b", 16 * MIB)
    with pytest.raises(pw.Overloaded):
        holding(account, "c", 10 * MIB)
    assert account.pace(30, 48 * MIB) == (3 * MIB, 2)
    assert account.pace(30, 100_000) == (1 << 16, 2)


def test_the_requests_of_a_connection_share_one_allowance():
    account, allowance = ByteAccount(64 * MIB), Allowance()
    reservations = [Reservation(account, "a") for _ in range(100)]
    for each in reservations:
        each.allowance = allowance
        each.add(ALLOWANCE_BYTES // 2)
    assert account.held == 98 * ALLOWANCE_BYTES // 2
    for each in reservations:
        each.close()
    assert (account.held, allowance.free) == (0, ALLOWANCE_BYTES)


def test_any_order_of_changes_keeps_to_the_limit_and_ends_at_zero():
    generator, account = random.Random(0), ByteAccount(64 * MIB)
    reservations = [Reservation(account, "a") for _ in range(20)]
    for _ in range(5000):
        one = reservations[at := generator.randrange(20)]
        with contextlib.suppress(pw.Overloaded):
            match generator.randrange(6):
                case 0:
                    one.close()
                    reservations[at] = Reservation(account, generator.choice("abc"))
                case 1:
                    one.move_to(generator.choice("abc"))
                case 2:
                    one.add(-generator.randrange(one.size + 1))
                case _:
                    one.add(1 << generator.randrange(27))
        sizes = [each.size for each in reservations if each.size > ALLOWANCE_BYTES]
        assert account.held == sum(sizes)
        assert sum(sorted(sizes)[:-1]) <= 64 * MIB
    for each in reservations:
        each.close()
    assert account.held == 0
