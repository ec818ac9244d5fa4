"""Stand-ins on the CPU for what only a card has."""

from xpuray_worker.device import Device


class _Pending:
    def query(self):
        return False

    def synchronize(self):
        pass


class CardLike(Device):
    """Work never seems done until it is waited for, and a graph is a rerun into the same output."""

    has_graphs = True
    replays = 0
    is_replaying = False

    def download(self, tensor):
        return tensor.clone()

    def mark(self):
        return _Pending()

    def capture(self, compute):
        output = compute().clone()

        def replay():
            self.replays += 1
            self.is_replaying = True
            try:
                return output.copy_(compute())
            finally:
                self.is_replaying = False

        return replay
