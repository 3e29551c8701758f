import asyncio

import pytest

from sandloop.actors.images.single_flight import SingleFlight


async def test_callers_share_one_try_which_outlasts_them_and_whose_failure_is_not_kept():
    flight, tries = SingleFlight(), asyncio.Queue()

    async def work():
        tries.put_nowait(result := asyncio.Future())
        return await result

    def ask():
        return asyncio.create_task(flight.run("image", work))

    impatient, patient = ask(), ask()
    first = await tries.get()
    impatient.cancel()
    await asyncio.wait([impatient])
    first.set_exception(OSError("no route"))
    with pytest.raises(OSError, match="no route"):
        await patient
    assert tries.empty()
    again, second = ask(), await tries.get()
    await flight.close()
    await asyncio.wait([again])
    assert second.cancelled() and again.cancelled()


async def test_only_the_work_that_nobody_waits_for_is_given_up_and_it_can_be_asked_for_again_at_once():
    flight = SingleFlight()
    go_on = asyncio.Event()
    finished = []

    async def work(name):
        await go_on.wait()
        finished.append(name)

    callers = [asyncio.create_task(flight.run(name, lambda name=name: work(name))) for name in "aabc"]
    await asyncio.sleep(0.01)
    for caller in callers[1:]:
        caller.cancel()
    await asyncio.sleep(0.01)
    flight.cancel_unwanted()
    go_on.set()
    await flight.run("c", lambda: work("c again"))
    await callers[0]
    assert sorted(finished) == ["a", "c again"]
