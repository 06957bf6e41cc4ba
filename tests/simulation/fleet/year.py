"""The fleet's year, as a row of shifts.

In a shift each station publishes for some minutes under that shift's weather, and the hub's pager
and a subscriber read. Until the next, the nodes are left to their own timers. The last few shifts
are quiet, so that all which waits can cross.
"""

from base64 import b85encode
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count
from unittest import mock

from simulation import policy_promises, promises
from simulation.clients import EVERYTHING, Client, Consumer, Follower, history, latest, publish
from simulation.fleet import checks, stick
from simulation.fleet.ageing import Ageing, rewrite_state_log
from simulation.fleet.layout import (
    AMPLE_BUDGET,
    CONFIG,
    DAY_S,
    IMAGE_BYTES,
    LINGER_S,
    PAGER,
    RIGHT_TIME,
    Fleet,
)
from simulation.policy_mesh import check_link, check_writes_win, labels_of
from simulation.world import World
from tidelog.client.protocol import Pause
from tidelog.model.event import Event
from tidelog.model.filter import Filter

WEATHERS = "clear", "flapping", "outage", "crashes", "stall"

_ALARMS = Filter("alarms.*")
_YEAR_S = 365 * DAY_S
_ALARM_AT_S = LINGER_S + 5
"""By then the shift's image has begun to cross."""
_URGENT_S = 10
_CONNECTION_S, _FLAPS = 20, 6
"""No connection lasts for a whole image."""
_QUIET_SHIFTS, _MOST_SHIFTS_TO_DRAIN = 7, 12
"""A tight budget lets about one image cross in two shifts."""
_PROBES, _TRIES = 6, 3
_FILLER_BYTES = 5000
_RESTING_STEPS = 2500


def run(seed, gateways=6, shifts=358, days=365, weather=None):
    """With a `weather`, the gateways have only that, and the hub has no faults. Returns what
    happened, by kind."""
    with (
        mock.patch("tidelog.actors.broker.dedup._RECENT_PUBLISHES", 8),
        mock.patch("tidelog.journal.journal._ALLOCATION_BYTES", 8192),
        mock.patch("tidelog.journal.journal._RESERVE_BYTES", 32_768),
        mock.patch("tidelog.journal.state_log._SLACK_BYTES", 2000),
    ):
        year = Year(World(seed), gateways, shifts, days * DAY_S / (shifts + _QUIET_SHIFTS), weather)
        year.play()
        return year.check()


def forecast(random):
    """Every weather, for a dozen shifts at most."""
    outage = ["outage"] * random.randint(2, 5)
    spells = [["clear"], ["clear"] * 2, ["flapping"], ["crashes"], ["crashes"], ["stall"], outage]
    random.shuffle(spells)
    return [weather for spell in spells for weather in spell]


class Year:
    def __init__(self, world, gateways, shifts, shift_s, weather):
        self.world, self.shifts, self.shift_s, self.weather = world, shifts, shift_s, weather
        self.fleet = fleet = Fleet(world, gateways, shift_s)
        self.hub = fleet.hub
        self.pager, self.follower = Consumer(PAGER, _ALARMS), Follower(_ALARMS)
        self.ageings = [Ageing(self.hub), Ageing(fleet.gateways[0])]
        self.starts = Ageing(fleet.remote)
        self.hub_lives, self.deadlines, self.happened = [], [], Counter()
        self._numbers, self._parcel = count(), None
        self._forecasts = defaultdict(list)

    def ask(self, node, flow, *arguments):
        client = Client(node, timeout_s=10)
        result = client.finish(flow(client, *arguments), seconds=600)
        client.kill()
        return result

    def publish(self, client, channel, size=0, events=1, subject=None):
        node = client.node
        batch = [
            Event([f"{node.name}:{next(self._numbers)}", self._noise(size)], subject=subject)
            for _ in range(events)
        ]
        return publish(client, node.ledger, node.name, channel, batch)

    def _noise(self, size):
        """Text that is about so many bytes when compressed, and little more before."""
        return b85encode(self.world.random.randbytes(size)).decode()

    # The year

    def play(self):
        world, fleet, random = self.world, self.fleet, self.world.random
        for node in (self.hub, fleet.remote, *fleet.gateways):
            node.switch_on()
        probes = self.probed_shifts()
        for ageing in (*self.ageings, self.starts) if probes else ():
            self.fill(ageing.node)
        world.run(60)
        backup_at = random.randrange(self.shifts // 4, self.shifts // 2)
        restore_at = backup_at + random.randint(1, max(1, min(self.shifts // 4, 14)))
        for shift in range(self.shifts):
            ends_at = world.now + self.shift_s
            self.work()
            self.carry(is_safe=False)
            if shift in probes:
                self.probe()
            if shift == backup_at:
                backup = self.hub.back_up()
            elif shift == restore_at:
                self.restore(backup)
            self.rest(ends_at - world.now)
        self.settle()

    def probed_shifts(self):
        """None is in the first quarter, in which caches fill."""
        step = self.shifts / (_PROBES + 2)
        return {self.shifts - 1 - int(n * step) for n in range(_PROBES) if step >= 1}

    def fill(self, node):
        """A disk that is still filling up would look like ageing."""
        for _ in range(node.settings.retention_size // _FILLER_BYTES):
            self.ask(node, self.publish, "filler", _FILLER_BYTES)

    def work(self):
        world, fleet = self.world, self.fleet
        is_hub_calm = self.weather or world.chance(0.8)
        if not is_hub_calm:
            self.shake(self.hub)
        clients = []
        for station in fleet.stations:
            if world.chance(0.2):
                station.clock_error = world.random.choice((-3, 0, 5)) * _YEAR_S + RIGHT_TIME
                self.happened["clocks set wrong"] += 1
        for gateway in fleet.gateways:
            clients.append(client := Client(gateway, timeout_s=10))
            client.begin(self.gateway_shift(client, is_hub_calm))
        clients.append(client := Client(fleet.remote, timeout_s=10))
        client.begin(self.routine(client))
        self.wake(fleet.old, self.routine)
        if world.chance(0.2) or not fleet.stranger.ledger:
            self.wake(fleet.stranger, self.publish, "readings.g0", awake_s=0.5)

        self.run_until_done(clients, _ALARM_AT_S - 10)
        self.read_on_hub(seconds=15)
        assert self.run_until_done(clients, 600), "a publisher never finished"
        for client in clients:
            client.kill()
        for node in fleet.members:
            node.crash_chance = 0
        world.run(_FLAPS * _CONNECTION_S)

    def rest(self, seconds):
        """A node that stays busy would make the run all but endless."""
        steps, most = count(), _RESTING_STEPS * len(self.fleet.members)
        is_busy = self.world.run(seconds, lambda: next(steps) > most)
        assert not is_busy, "the fleet never came to rest"

    def run_until_done(self, clients, seconds):
        return self.world.run(seconds, lambda: all(client.done for client in clients))

    def wake(self, node, flow=None, *arguments, awake_s=3):
        node.switch_on()
        if flow:
            self.ask(node, flow, *arguments)
        self.world.run(awake_s)
        node.switch_off()

    def read_on_hub(self, seconds):
        client = Client(self.hub, timeout_s=10)
        client.begin(self.follower.follow(client))
        self.world.run(seconds)
        client.kill()
        self.hub.crash_chance = 0
        self.ask(self.hub, self.pager.catch_up)

    def routine(self, client):
        name, world = client.node.name, self.world
        yield from self.publish(client, f"readings.{name}", size=30, events=5)
        yield from self.publish(client, f"{world.random.choice(('logs', 'private'))}.{name}", 300)
        if world.chance(0.3) and not client.node.is_old:
            yield from self.publish(client, CONFIG, subject=world.random.choice(("rate", "limit")))
        if world.chance(0.3) and client.node not in self.fleet.gateways:
            yield from self.publish(client, f"alarms.{name}")

    # Weather

    def gateway_shift(self, client, is_hub_calm):
        gateway, world = client.node, self.world
        line, began_at = gateway.lines[self.hub], world.now
        was_connected = bool(gateway.actors["peer-link"].wires) and line.is_up
        weather = self.begin_weather(gateway, line)
        self.happened[f"shifts with weather: {weather}"] += 1
        image = yield from self.publish(client, f"images.{gateway.name}", IMAGE_BYTES)
        yield from self.routine(client)
        yield Pause(max(0, began_at + _ALARM_AT_S - world.now))
        alarm = yield from self.publish(client, f"alarms.{gateway.name}")
        if not (is_hub_calm and was_connected):
            return
        if weather == "clear":
            self.deadlines.append(checks.Deadline(alarm, _URGENT_S, "an alarm had to wait"))
        elif weather == "flapping" and gateway.peers[self.hub].budget == (AMPLE_BUDGET,):
            seconds = LINGER_S + _FLAPS * _CONNECTION_S
            self.deadlines.append(checks.Deadline(image, seconds, "a flapping link got nowhere"))

    def begin_weather(self, gateway, line):
        world, random = self.world, self.world.random
        if not self._forecasts[gateway]:
            self._forecasts[gateway] = forecast(random)
        weather = self.weather or self._forecasts[gateway].pop()
        line.is_up = weather != "outage"
        match weather:
            case "outage":
                line.forget()
            case "flapping":
                for flap in range(_FLAPS):
                    world.after(LINGER_S + 10 + flap * _CONNECTION_S, line.cut)
            case "crashes":
                self.shake(gateway)
            case "stall":
                gateway.actors["writer"].pause(2 * gateway.settings.write_timeout)
        return weather

    def shake(self, node):
        """The power goes while it publishes or sends, and it may crash at any step on its disk."""
        random = self.world.random
        node.crash_chance = 0.02
        at = random.choice((random.random() * 0.02, LINGER_S + random.random() * 10))
        self.world.after(at, node.cut_power)

    def carry(self, is_safe):
        """A stick goes to the remote site and back. It may be lost, cut short, or read twice."""
        remote, hub, random = self.fleet.remote, self.hub, self.world.random
        if not is_safe and random.random() < 0.6:
            return
        for node, peer in ((remote, hub), (hub, remote)):
            mishap = None if is_safe else random.choice((None, None, "lost", "cut short", "twice"))
            parcel = self._parcel and {"lost": None, "cut short": self._parcel[:2]}.get(
                mishap, self._parcel
            )
            for _ in range(2 if mishap == "twice" else 1):
                self._parcel = self.ask(node, stick.visit, peer, parcel)
            self.happened["parcels carried"] += 1

    def restore(self, backup):
        self.end_hub_life()
        self.hub.restore(backup)
        self.pager, self.follower = replace(self.pager, steps=[]), Follower(_ALARMS)
        self.world.run(60)
        self.happened["restores of the hub"] += 1

    def probe(self):
        for ageing in self.ageings:
            node = ageing.node
            self.ask(node, self.publish, "probe")  # Its timers are late, and catch up.
            self.world.run(30)
            ageing.weigh()
            for _ in range(_TRIES):
                with ageing.counting("a publish"):
                    self.ask(node, self.publish, "probe")
                self.world.run(30)
            ageing.keep_least("a publish", _TRIES)
            self.ask(node, history, Filter("probe"), 1)
            with ageing.counting("a read"):
                self.ask(node, history, Filter("probe"), 1)
        # Memory that is never given back shows only on a node that is not restarted for this.
        ageing = self.starts
        rewrite_state_log(ageing.node)
        ageing.node.switch_off()
        with ageing.counting("a start"):
            ageing.node.switch_on()
            self.world.run(0.1)
        self.world.run(30)
        ageing.weigh()

    def settle(self):
        fleet = self.fleet
        for gateway in fleet.gateways:
            gateway.lines[self.hub].is_up = True
        for shift in range(_QUIET_SHIFTS):
            if shift == _QUIET_SHIFTS - 3:
                self.drain()
            if shift >= _QUIET_SHIFTS - 3:
                self.wake(fleet.old)
                self.carry(is_safe=True)
                self.read_on_hub(seconds=1)
            self.rest(self.shift_s)
        fleet.old.switch_on()

    def drain(self):
        def is_behind(gateway):
            ours, theirs = (
                node.actors["peer-link"].core.mesh.holdings for node in (gateway, self.hub)
            )
            images = ours.held.on(f"images.{gateway.name}".__eq__)
            return images.minus(theirs.held).minus(theirs.holes)

        for _ in range(_MOST_SHIFTS_TO_DRAIN):
            if any(map(is_behind, self.fleet.gateways)):
                self.rest(self.shift_s)

    # Judgement

    def check_reads(self, node):
        """Returns its life so far."""
        self.ask(node, history, Filter("probe"))
        self.world.run(15)
        events, life = self.ask(node, history), checks.Life(node, [self.pager])
        policy_promises.check_kept(EVERYTHING, events, life.fates)
        return life

    def end_hub_life(self):
        self.read_on_hub(seconds=1)
        life = self.check_reads(self.hub)
        life.check()
        policy_promises.check_follower(self.follower, life.fates)
        promises.check_consumer(self.pager.steps)
        self.hub_lives.append(life)
        return life

    def check(self):
        fleet, hub = self.fleet, self.hub
        hub_life, arrivals = self.end_hub_life(), checks.Arrivals(self.hub_lives)
        lives = [self.check_reads(station) for station in fleet.stations]
        checks.check_grants(hub, [*self.hub_lives, *lives, checks.Life(fleet.stranger)])
        for life in lives:
            life.fates.peers = {"hub": arrivals}
            life.check()
            grants = hub.peers[life.node]
            check_link(life.fates, hub_life.fates, hub_life.kept.state, grants.receive.__contains__)
            check_link(hub_life.fates, life.fates, life.kept.state, grants.send.__contains__)
        self.check_latest([hub_life, *(life for life in lives if not life.node.is_old)])
        for deadline in self.deadlines:
            deadline.check(arrivals)
        for gateway in fleet.gateways:
            checks.check_budget(gateway, hub)
        grown = [own for ageing in (*self.ageings, self.starts) for own in ageing.grown()]
        assert not grown, f"a node has aged: {'; '.join(grown)}"
        return self.happened + self.tally([hub_life, *lives])

    def check_latest(self, lives):
        found = [labels_of(self.ask(life.node, latest, CONFIG)) for life in lives]
        assert all(own == found[0] for own in found), f"latest differs between nodes: {found}"
        for life in lives:
            check_writes_win(life.fates, found[0], CONFIG)

    def tally(self, lives):
        happened = Counter({"days": round(self.world.now / DAY_S)})
        happened.update(
            f"{own.attempt.channel.partition('.')[0]} in time" for own in self.deadlines
        )
        for life in lives:
            node = life.node
            happened += life.fates.counts()
            happened.update(attempt.error or attempt.outcome for attempt in node.ledger)
            happened.update(record.kind for record in node.audit)
            happened["packs"] += node.tally["rename pack.tmp"]
            happened["power cuts"] += node.boots
            happened["events in holes"] += life.kept.state.holes.count()
        return happened
