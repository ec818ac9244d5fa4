"""Where a conversation's last query ended, which is where its next one will resume.

Once a user asks something new, chat templates drop the reasoning of the whole tool loop before it. So that prompt
shares nothing with the loop's turns beyond their query, and needs the state and the windows from there.
"""

from collections import OrderedDict

from xpuray_worker.scheduling.sequence import Sequence
from xpuray_worker.scheduling.states import prompt_end

_MOST_QUERIES = 4096


class Queries:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._keys: OrderedDict[bytes, None] = OrderedDict()  # of the page that ends each, the most recently seen last

    def note(self, sequence: Sequence) -> int:
        """In a tool loop, the page boundary at which its query ended, if that came by here. Otherwise 0."""
        count = max(0, prompt_end(sequence, self._block_size)) // self._block_size
        keys, in_tool_loop = sequence.page_keys(count, self._block_size), sequence.sampling.in_tool_loop
        while in_tool_loop and count and keys[count - 1] not in self._keys:
            count -= 1
        if count:
            self._keys[keys[count - 1]] = None
            self._keys.move_to_end(keys[count - 1])
            if len(self._keys) > _MOST_QUERIES:
                self._keys.popitem(last=False)
        return count * self._block_size if in_tool_loop else 0
