import pytest

from tests.support.fake_executor import host_at
from xpuray.supervision.blame import Hold, Witness, blame
from xpuray.supervision.observations import Diagnostics, RankPlacement, RankStatus
from xpuray_worker.protocol.progress import Progress


@pytest.mark.parametrize(("kind", "rank"), [("hang", 1), ("wrong_answer", None)])
def test_a_rank_that_is_not_resting_is_blamed_for_a_hang_but_not_for_a_wrong_answer(kind, rank):
    """A follower first rests a second after its last step, which is later than the canary's answer."""
    status = RankStatus("running", Progress(collectives_entered=9, collectives_left=9))
    witnesses = [
        Witness(each, RankPlacement(host_at("host")), status, Diagnostics(), resting=each == 0) for each in range(2)
    ]
    verdict = blame(witnesses, kind, "")
    assert (verdict.kind, verdict.rank) == (kind, rank)


def blame_stages(hold, *ranks):
    """Each rank is a stage, given as whether it rests and its page."""
    witnesses = [
        Witness(
            rank,
            RankPlacement(host_at("host"), stage=len(ranks) - 1 - rank),
            RankStatus("running", page),
            Diagnostics(),
            resting=resting,
        )
        for rank, (resting, page) in enumerate(ranks)
    ]
    verdict = blame(witnesses, "hang", "", hold)
    return verdict.rank, verdict.stage


@pytest.mark.parametrize(("sender_rests", "culprit"), [(True, (None, None)), (False, (1, 0))])
def test_a_rank_that_still_waits_for_what_was_handed_to_it_is_not_blamed(sender_rests, culprit):
    receiver, sender = Progress(planned=7, completed=6, handed_on=7, awaited=7), Progress(planned=7, handed_on=7)
    assert blame_stages(Hold(7, 1), (True, receiver), (sender_rests, sender)) == culprit


def test_a_last_stage_whose_card_never_finishes_an_embedding_is_blamed_although_its_host_waits():
    last, first = Progress(planned=7, completed=6, handed_on=6, awaited=7), Progress(planned=6, handed_on=6, awaited=7)
    assert blame_stages(Hold(7, 1), (True, last), (True, first)) == (0, 1)


def test_the_rank_that_reads_no_plans_is_blamed_and_not_rank_0_which_it_holds_up():
    assert blame_stages(None, (False, Progress(held_up=1)), (False, Progress()), (True, Progress())) == (1, 1)
