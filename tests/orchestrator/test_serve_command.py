from unittest.mock import Mock

import pytest

from xpuray.commands.serve import _follow_start_up
from xpuray.replicas.messages import StartUp
from xpuray_worker.protocol import Loading


@pytest.mark.parametrize(("answers", "is_drained"), [([], False), ([StartUp(Loading("weights"))], True)])
def test_an_interrupted_start_drains_the_replicas_once_one_has_answered(answers, is_drained):
    replica = Mock()
    replica.start_up.remote().result.side_effect = [*answers, KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        _follow_start_up(replica, Mock(), 20)
    assert replica.drain.remote.called == is_drained
