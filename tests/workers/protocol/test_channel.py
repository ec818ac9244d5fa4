import os
import socket
from itertools import pairwise
from threading import Thread

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xpuray_worker.protocol.channel import Channel, ChannelClosedError, Unframer, accept, connect, frame, listen
from xpuray_worker.protocol.messages import Abort, Sampling, Submit, ToRank

MESSAGES = [Submit(1, list(range(300)), Sampling(max_tokens=4, logit_bias=((3, -1.5),))), Abort(1), Abort(2)]


@given(st.lists(st.integers(0, 800)))
def test_messages_arrive_whole_however_the_bytes_are_cut(cuts):
    data = b"".join(map(frame, MESSAGES))
    edges = [0, *sorted(cuts), len(data) + 800]
    unframer = Unframer(ToRank)
    assert [m for a, b in pairwise(edges) for m in unframer.feed(data[a:b])] == MESSAGES


def test_last_words_are_delivered_before_the_close_is_raised():
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(frame(Abort(7)))
    channel = Channel(ours, ToRank)
    assert channel.receive(1) == [Abort(7)]
    with pytest.raises(ChannelClosedError):
        channel.receive(1)
    channel.close()


def test_a_listener_hears_only_from_those_who_know_the_secret():
    secret = os.urandom(32)
    listener, address = listen("tcp:127.0.0.1:0")
    with listener, connect(address, os.urandom(32), 5) as stranger, connect(address, secret, 5) as rank:
        rank.sendall(frame(Abort(2)))
        channel = Channel(accept(listener, secret, 5), ToRank)
        assert channel.receive(5) == [Abort(2)]
        assert stranger.recv(1) == b""
        channel.close()


def test_a_silent_peer_is_dropped_and_a_secret_may_come_in_pieces(monkeypatch):
    monkeypatch.setattr("xpuray_worker.protocol.channel.GREETING_DEADLINE_S", 1)
    secret = os.urandom(32)
    listener, address = listen("tcp:127.0.0.1:0")
    with listener, connect(address, b"", 5) as silent, connect(address, secret[:9], 5) as rank:
        Thread(target=lambda: (silent.recv(1), rank.sendall(secret[9:] + frame(Abort(2))))).start()
        channel = Channel(accept(listener, secret, 5), ToRank)
        assert channel.receive(5) == [Abort(2)]
        channel.close()


def test_a_listener_that_nobody_calls_says_what_it_waited_for():
    listener, _ = listen("tcp:127.0.0.1:0")
    with listener, pytest.raises(TimeoutError, match="no rank of the group connected"):
        accept(listener, os.urandom(32), 0.01)
