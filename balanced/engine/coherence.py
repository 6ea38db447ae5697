"""Keeping persistent replicas alike, whatever the user changes between steps and whatever their passes write."""

from collections.abc import Callable, Collection, Sequence
from itertools import count

from balanced.core.devices import DeviceStream, barrier
from balanced.engine.replica import Replica
from balanced.replication.module_state import Entry, ModuleState, adds_code, changes_the_tree
from balanced.replication.writes.checksum import Checksum
from balanced.replication.writes.reconcile import copy_entries, copy_tensors, follow, mover
from balanced.replication.writes.tracker import Watch, WriteTracker


class Coherence:
    """Carries changes from the user's module (the master) to the other replicas, and writes from one replica to all.

    `forget_graphs` is called for a device whose graphs may hold what its replica no longer does.
    """

    def __init__(
        self, replicas: Sequence[Replica], tracker: WriteTracker, forget_graphs: Callable[[DeviceStream], None]
    ) -> None:
        self._replicas, self._master, self._streams = replicas, replicas[0], [replica.stream for replica in replicas]
        self.tracker, self._forget_graphs = tracker, forget_graphs
        self._trained = [weight.requires_grad for weight in self._master.weights]
        self._checksums: dict[str, Checksum] = {}  # of the last audit
        self._turns = count()
        self.auditing = self._was_training = self._mistrusted = self._rebuild = False
        self.replays_write_nothing = False  # that is known of the last pass, and nobody edits the module
        self._edited = self._waived = False
        self.end_step()

    @property
    def unsettled(self) -> bool:
        """Whether the next step must call `follow_master`, even if nobody touches the module."""
        return self._mistrusted or self._rebuild

    def mistrust(self) -> None:
        """Have the next step copy the master to all replicas, as after a step that failed midway."""
        self._mistrusted = True

    def end_step(self) -> None:
        """Note the master's tensors as the step left them, so that any later change counts as the user's."""
        self._versions, self._addresses = self._master.state.versions(), self._master.addresses()

    def follow_master(self, force: bool) -> bool:
        """Copy the user's changes to the replicas. False if weights or layers changed: they must be built anew."""
        master = self._master
        outdated, touched = not master.state.unchanged(), master.state.touched(self._versions)
        entries = master.state.changes() if outdated else set()
        if self._rebuild or changes_the_tree(entries):
            return False
        if touched and (self._addresses != master.addresses() or self._refrozen()):
            return False
        if entries:
            self._forget_graphs(master.stream)
        if force or outdated or touched or self._mistrusted:
            self.realign()
            self._mistrusted = False
            self.end_step()
        if adds_code(entries):
            self.tracker.schedule.read_code(master.state)
        modes = master.state.modes()
        for replica in self._replicas[1:]:
            if replica.state.modes() != modes:
                for module, mode in zip(replica.modules, modes, strict=True):
                    module.training = mode
        return True

    def _refrozen(self) -> bool:
        return self._trained != [weight.requires_grad for weight in self._master.weights]

    def realign(self) -> None:
        """Make every replica like the master."""
        master, outdated = self._master, [r for r in self._replicas if not r.state.unchanged()]
        entries = sorted(set[Entry]().union(*(replica.state.changes() for replica in outdated)), key=repr)
        barrier(self._streams)
        self._copy(master.state.watched, master)
        for replica in self._replicas[1:] if entries else ():
            self._forget_graphs(replica.stream)
            copy_entries(entries, master.state, replica.state, mover(master.stream, replica.stream))
        barrier(self._streams)
        self._renew(self._replicas if entries else outdated, entries)

    def _copy(self, paths: Collection[str], source: Replica) -> None:
        for replica in self._replicas:
            copy_tensors(paths, source.state, replica.state, source.stream, replica.stream)

    def _renew(self, replicas: Sequence[Replica], entries: Collection[Entry]) -> None:
        for replica in replicas:
            replica.state = ModuleState(replica.modules[0])
        self._rebuild |= changes_the_tree(entries)
        if self._master in replicas:
            self.end_step()

    def begin_step(self, training: bool) -> None:
        """Decide whether this step is audited. If so, first look for what the user wrote through `.data`."""
        tracker, master, was_audited = self.tracker, self._master, self.auditing
        self._waived = training and self.replays_write_nothing and not (tracker.written or self._edited)
        if self._was_training and not training:  # so that no run ends, or is judged, with replicas that differ
            tracker.schedule.extend(1)
        self._was_training = training
        self.auditing = len(self._replicas) > 1 and tracker.begin_step((training, master.state.modes()), self._waived)
        if self.auditing:
            self._begin_audit(was_audited)

    def before_python(self) -> None:
        """Before a pass that is no replay. Code that names `.data` is audited whenever it runs."""
        self.replays_write_nothing = False
        if self._waived and self.tracker.schedule.always and len(self._replicas) > 1 and not self.auditing:
            self.auditing = True
            self._begin_audit(was_audited=False)

    def _begin_audit(self, was_audited: bool) -> None:
        tracker, master = self.tracker, self._master
        barrier(self._streams)
        own, *others = (Watch(replica.state, replica.stream, 0).checksums() for replica in self._replicas)
        edited = {
            path
            for path, now in own.items()
            if now != self._checksums.get(path) and all(theirs.get(path, now) != now for theirs in others)
        }
        self._checksums = own
        if edited := edited - tracker.exempt:
            self._copy(edited, master)
            barrier(self._streams)
            tracker.schedule.always = self._edited = True
            tracker.warn_of_edits(() if was_audited else edited)

    def watch(self, shares: Sequence[int]) -> list[Watch]:
        """A `Watch` of each replica, before a micro-batch whose Python runs, or that is audited.

        To spare the host, only the master's and, in turn, one other's are thorough.
        """
        active = [i for i, rows in enumerate(shares) if rows]
        thorough = active if self.auditing else (0, active[next(self._turns) % len(active)])
        return [Watch(r.state, r.stream, shares[i], i in thorough) for i, r in enumerate(self._replicas)]

    def _wrote(self, watches: Sequence[Watch]) -> bool:
        """Whether a pass wrote anything. If so, every replica has been looked at in full."""
        if self.auditing or any(watch.look(watch.thorough) for watch in watches):
            return sum(watch.look() for watch in watches) > 0
        return False

    def reconcile(self, watches: Sequence[Watch], shares: Sequence[int], replayed: bool) -> bool:
        """Copy a micro-batch's writes to all, and say whether it found any.

        A `replayed` graph leaves no trace, but writes what its capture did.
        """
        tracker, entries, found = self.tracker, list[Entry](), False
        if self._wrote(watches) or self.auditing:
            writes = tracker.compare(watches, self._checksums if self.auditing else None)
            lead, entries, found = watches[writes.lead], writes.entries, bool(writes.entries or writes.tensors)
            others = [watch for watch in watches if watch is not lead]
            follow(writes, lead, others, tracker.named)
            for watch in others if entries else ():
                if writes.new_tensors or not watch.rows:
                    self._forget_graphs(watch.stream)
            self._rebuild |= self._refrozen()
            for replica in self._replicas if writes.tensors else ():
                replica.written = [t.data for path, t in replica.state.watched.items() if path in tracker.written]
        if replayed and tracker.written:
            barrier(self._streams)
            self._copy(tracker.written, self._replicas[shares.index(max(shares))])
            barrier(self._streams)
        self._renew([r for r, w in zip(self._replicas, watches, strict=False) if entries or w.outdated], entries)
        return found
