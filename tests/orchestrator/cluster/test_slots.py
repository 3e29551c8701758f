import asyncio
import random

from sandloop.orchestrator.cluster.slots import Slots


class Holders:
    """Episodes that keep their slots until they are told to end."""

    def __init__(self, size):
        self.slots = Slots(size)
        self.running = []
        self.tasks = []

    async def ask(self, client, count):
        self.tasks += [asyncio.create_task(self._hold(client)) for _ in range(count)]
        await asyncio.sleep(0)

    async def _hold(self, client):
        async with self.slots.held(client):
            ended = asyncio.Event()
            self.running.append((client, ended))
            await ended.wait()

    async def end_the_oldest(self, count):
        for _ in range(count):
            self.running.pop(0)[1].set()
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    def shares(self, clients):
        return [self.slots.held_by(client) for client in clients]


async def test_each_client_gets_an_equal_share_and_what_one_leaves_goes_to_the_others():
    holders = Holders(12)
    await holders.ask("a", 100)
    await holders.ask("b", 100)
    await holders.ask("c", 2)
    assert holders.shares("abc") == [12, 0, 0]
    await holders.end_the_oldest(12)
    assert holders.shares("abc") == [5, 5, 2]
    await holders.end_the_oldest(24)
    assert holders.shares("abc") == [6, 6, 0]


async def test_clients_take_turns_at_a_single_slot():
    holders = Holders(1)
    for client in "abc":
        await holders.ask(client, 5)
    served = ""
    for _ in range(7):
        served += holders.running[0][0]
        await holders.end_the_oldest(1)
    assert served == "aabcabc"


async def test_no_slot_is_lost_whenever_an_episode_is_cancelled():
    chance = random.Random(0)
    holders = Holders(3)
    for _ in range(2000):
        await holders.ask(chance.choice("ab"), chance.randrange(2))
        live = [task for task in holders.tasks if not task.done()]
        for task in chance.sample(live, min(len(live), chance.choice([0, 0, 0, 0, 3]))):
            task.cancel()
        holders.tasks = live
        assert holders.slots.in_use <= 3
    await asyncio.sleep(0)
    await holders.ask("a", 5)
    for _ in range(5):
        await asyncio.sleep(0)
    assert holders.slots.in_use == 3
    for task in holders.tasks:
        task.cancel()
    await asyncio.gather(*holders.tasks, return_exceptions=True)
    assert (holders.slots.in_use, holders.slots.waiting) == (0, 0)
