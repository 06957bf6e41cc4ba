"""What a pool decides, without processes or a node."""

from random import Random

import msgspec
import pytest
from msgspec import Raw

from tidelog.client import Event, Page
from tidelog.client.pool.pace import Pace
from tidelog.client.pool.schedule import Schedule
from tidelog.model.cursor import Cursor
from tidelog.model.ledger import Ledger, Stage, Stretch


def at(seq):
    return str(Cursor(seq, 1))


def page(subjects, after=0, end=None):
    """An event for each subject, numbered from 1, of which the page has those after `after`."""
    events = [Event(Raw("0"), subject=s, cursor=at(n)) for n, s in enumerate(subjects, 1)]
    return Page(events[after:end], at(end or len(subjects)), False)


def begin(subjects, attempts=3):
    schedule = Schedule(at(0), Ledger(), attempts, backoff_s=1)
    schedule.add(page(subjects))
    return schedule


def successor(schedule, subjects, attempts=3, end=None, is_exact=True):
    """What a new pool makes of the ledger, as the node kept it."""
    ledger = msgspec.msgpack.decode(msgspec.msgpack.encode(schedule.ledger()), type=Ledger)
    ledger.is_exact = is_exact
    following = Schedule(schedule.position, ledger, attempts, backoff_s=1)
    following.add(page(subjects, Cursor.parse(schedule.position).seq, end))
    return following


def take_all(schedule, now=0):
    return [task for (task,) in iter(lambda: schedule.take(now), [])]


def seqs(tasks):
    return [task.seq for task in tasks]


def test_schedule_keeps_subjects_in_order_and_the_position_behind_unfinished_events():
    schedule = begin(["a", "b", "a", None, None])
    schedule.add(Page([], at(9), False))
    a1, *others = take_all(schedule)
    assert seqs(others) == [2, 4, 5]
    schedule.finish(others)
    for now, retry_at in ((0, 1), (1, 3)):
        schedule.fail(a1, "boom", now)
        assert (schedule.take(retry_at - 0.01), schedule.take(retry_at)) == ([], [a1])
    schedule.fail(a1, "boom", 3)
    assert (list(schedule.given_up), schedule.take(99), schedule.position) == ([a1], [], at(0))
    schedule.finish([a1])
    assert schedule.position == at(2)
    schedule.finish(schedule.take(99))
    assert schedule.position == at(9)


def test_ledger_names_the_unfinished_events_however_many_have_finished():
    subjects = ["slow", *[None] * 200_000, "slow", "slow"]
    schedule = begin(subjects)
    _, *others = take_all(schedule)
    schedule.finish(others)
    assert schedule.events.has_room()
    assert schedule.ledger().unfinished == [
        Stretch(1, 1, 1, 1, Stage.RUNNING),
        Stretch(200_002, 200_003, 2, 0, Stage.WAITING),
    ]


def test_pool_that_has_not_read_all_of_its_ledger_passes_the_rest_on():
    subjects = ["a", "a", "a", None, "a"]
    first = begin(subjects)
    first.finish(take_all(first)[1:])
    second = successor(first, subjects, end=2)
    third = successor(second, subjects)
    assert [(task.seq, task.tries) for task in third.events.tasks.values()] == [
        (1, 1),
        (2, 0),
        (3, 0),
        (5, 0),
    ]


def test_failed_batch_counts_against_none_and_its_events_run_alone_in_order():
    schedule = begin(["a", "b", "a", "b", "a", None])
    batch, other = schedule.take(0, 4), schedule.take(0, 4)
    assert (seqs(batch), seqs(other)) == ([1, 2, 3, 4], [6])
    schedule.finish(other)
    schedule.put_back(batch, alone=batch)
    calls = []
    while tasks := schedule.take(0, 4):
        calls.append([(task.seq, task.tries) for task in tasks])
        schedule.finish(tasks)
    assert calls == [[(seq, 1)] for seq in range(1, 6)]


@pytest.mark.parametrize("attempts", [1, 2, 5])
def test_event_that_ran_beside_one_that_kills_the_pool_is_not_set_aside(attempts):
    subjects, deaths = [None, None], 0
    schedule = begin(subjects, attempts)
    while not schedule.given_up:
        if 2 in seqs(running := take_all(schedule)):
            schedule, deaths = successor(schedule, subjects, attempts), deaths + 1
        else:
            schedule.finish(running)
    assert (seqs(schedule.given_up), deaths) == ([2], max(attempts, 2))


def test_event_is_not_set_aside_on_the_word_of_a_ledger_that_may_be_stale():
    (schedule := begin([None], attempts=1)).take(0)
    assert seqs(successor(schedule, [None], 1, is_exact=True).given_up) == [1]
    assert seqs(successor(schedule, [None], 1, is_exact=False).take(0)) == [1]


@pytest.mark.parametrize("seed", range(100))
def test_every_event_finishes_once_and_in_order_through_failures_and_deaths(seed):
    random = Random(seed)
    subjects = [random.choice(["a", "b", "c", None]) for _ in range(60)]
    schedule, calls, ended, read = begin(subjects), [], [], 60
    for now in range(0, 10**9, 10):
        if len(ended) == len(subjects) or now > 100_000:
            break
        step = random.random()
        if step < 0.4 and (tasks := schedule.take(now, random.choice([1, 5]))):
            for task in tasks:
                earlier = [n for n, s in enumerate(subjects[: task.seq - 1], 1) if s]
                same = {n for n in earlier if subjects[n - 1] == task.event.subject}
                assert same <= {*ended, *seqs(tasks), *seqs(schedule.given_up)}
            calls.append(tasks)
        elif step < 0.8 and calls:
            tasks, how = calls.pop(random.randrange(len(calls))), random.random()
            if how < 0.3 and len(tasks) > 1:
                schedule.put_back(tasks, alone=tasks)
            elif how < 0.3:
                schedule.fail(tasks[0], "boom", now)
            else:
                refused = [task for task in tasks if random.random() < 0.2]
                schedule.pass_over(tasks)
                schedule.finish(finished := [task for task in tasks if task not in refused])
                ended += seqs(finished)
                for task in refused:
                    schedule.fail(task, "no", now, is_final=True)
        elif step < 0.9 and schedule.given_up:
            ended.append(schedule.given_up[0].seq)
            schedule.finish([schedule.given_up.popleft()])
        elif step < 0.97:
            schedule.add(page(subjects, read))
            read = 60
        else:
            read = random.randint(Cursor.parse(schedule.position).seq or 1, 60)
            schedule, calls = successor(schedule, subjects, end=read), []
        assert sum(own.events for own in schedule.ledger().unfinished) == 60 - len(ended)
        assert set(range(1, Cursor.parse(schedule.position).seq + 1)) <= set(ended)
    assert sorted(ended) == list(range(1, 61))


def test_end_of_a_retry_is_saved_before_the_next_call_however_busy_the_pool():
    saves(pace := Pace(False), 30, 0)
    for was_retry in (False, True):
        pace.on_call_ended(was_retry)
        assert pace.must_save_before(1, False, 0) == was_retry


def saves(pace, calls, each_s, is_retry=False):
    saved = []
    for call in range(calls):
        if pace.must_save_before(1, is_retry, now := call * each_s):
            pace.on_saved(now, now)
            saved.append(call)
    return saved


def test_only_quick_first_tries_begin_unsaved_and_after_a_crash_as_many_are_saved():
    assert saves(Pace(False), 1100, 1e-6) == [*range(20), 520, 1021]
    assert saves(Pace(True), 1100, 1e-6) == [*range(520), 1020]
    assert saves(Pace(False), 100, 0.2) == saves(Pace(False), 100, 0, True) == [*range(100)]
