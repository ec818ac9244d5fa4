import pytest

from xpuray.cluster.environment import rank_environment
from xpuray.cluster.layout import cards_by_rank, claims_of, place_on_cpus, spread_ranks
from xpuray.config.settings import Settings
from xpuray.hardware.cards import Card
from xpuray.hardware.host import Claim, Host
from xpuray.hardware.sysfs import IntelGpu
from xpuray_worker.config import ConfigError


def sized(tp, dp=1, pp=1, **others):
    return Settings(model="m", tensor_parallel_size=tp, data_parallel_size=dp, pipeline_parallel_size=pp, **others)


def spread(free_of_four, tp, ranks_per_device=1, pp=1, **operator):
    cards = tuple(Card(index, "xpu", "") for index in range(4))
    hosts = [Host(name, name, "python", ((0,),), 1, cards, 4, free) for name, free in free_of_four.items()]
    settings = sized(tp, pp=pp, ranks_per_device=ranks_per_device)
    return {host.node_id: count for host, count in spread_ranks(hosts, "xpu", settings, operator)}


def test_a_group_stays_on_the_first_host_that_holds_it():
    assert spread({"near": 2, "far": 4}, 2) == {"near": 2}
    assert spread({"near": 2, "far": 4}, 3) == {"far": 3}


def test_a_group_that_fits_no_host_spans_the_fewest():
    assert spread({"a": 1, "b": 2, "c": 4}, 6) == {"c": 4, "b": 2}


def test_ranks_that_share_cards_need_fewer():
    assert spread({"only": 2}, 3, ranks_per_device=2) == {"only": 3}


def test_cpu_ranks_may_outnumber_the_cores():
    assert [each.node for each in place_on_cpus([cpu_host("near", 1), cpu_host("far", 1)], sized(9))] == ["near"] * 9


def test_cpu_ranks_span_hosts_whose_cpus_hold_them_only_together():
    placements = place_on_cpus([cpu_host("near", 1), cpu_host("far", 1)], sized(2))
    assert [each.node for each in placements] == ["near", "far"]


def test_too_few_cards_is_an_error_with_the_number_found_and_the_reason():
    with pytest.raises(ConfigError, match="3 Intel cards are needed, but 2 were found under ZE_AFFINITY_MASK=2,3"):
        spread({"only": 4}, 3, ZE_AFFINITY_MASK="2,3")
    with pytest.raises(ConfigError, match="4 were found, and other work in the Ray cluster holds 3"):
        spread({"only": 1}, 2)


def cpu_host(name, num_cpus):
    return Host(name, name, "python", tuple((core,) for core in range(num_cpus)), num_cpus)


def pin_in_turn(hosts, num_ranks, num_groups, num_placed=None):
    """The host and CPUs of each rank of each group."""
    claims, groups = [], []
    for _ in range(num_placed or num_groups):
        placements = place_on_cpus([host.beside(claims, 0) for host in hosts], sized(num_ranks, num_groups))
        claims += claims_of(placements)
        groups.append(
            [(placement.node, rank_environment(placements, rank, {}).cpus) for rank, placement in enumerate(placements)]
        )
    return groups


def test_cpu_replicas_on_one_host_get_cores_of_their_own():
    assert pin_in_turn([cpu_host("a", 8)], 2, 2) == [[("a", (0, 1)), ("a", (2, 3))], [("a", (4, 5)), ("a", (6, 7))]]


def test_cpu_replicas_spread_over_hosts_and_one_that_is_alone_has_all_the_cores():
    groups = pin_in_turn([cpu_host("a", 2), cpu_host("b", 2)], 1, 3)
    assert groups == [[("a", (0,))], [("b", (0, 1))], [("a", (1,))]]


def test_a_cpu_group_beyond_those_that_a_host_expected_is_not_pinned():
    assert pin_in_turn([cpu_host("a", 5)], 1, 2, num_placed=3)[2] == [("a", ())]


def test_a_cpu_group_that_has_lost_a_host_does_not_crowd_the_rest():
    with pytest.raises(ConfigError, match="needs 2 of Ray's CPUs, with 1 free"):
        place_on_cpus([cpu_host("a", 2).beside([Claim("a", (), 1)], 0)], sized(2, 2), may_crowd=False)


@pytest.mark.parametrize("num_slots", [0, 4])
def test_claimed_cards_are_busy_whatever_ray_reports(num_slots):
    host = Host("a", "a", "python", ((0,),), 1, tuple(Card(index, "xpu", "") for index in range(4)), num_slots)
    host = host.beside([Claim("a", ("xpu:0", "xpu:2")), Claim("b", ("xpu:1",))], num_slots)
    assert [card.index for card in host.unclaimed_cards("xpu", {})] == [1, 3]
    with pytest.raises(ConfigError, match="holds 2"):
        spread_ranks([host], "xpu", sized(3), {})


def test_a_stage_stays_on_one_host_and_rank_0_on_the_replicas():
    assert list(spread({"near": 3, "far": 4}, 2, pp=3).items()) == [("near", 2), ("far", 4)]
    assert list(spread({"near": 1, "b": 2, "c": 4}, 1, pp=5).items()) == [("near", 1), ("c", 4)]
    assert spread({"near": 1, "b": 3, "c": 3}, 2, pp=2) == {"b": 2, "c": 2}
    assert spread({"near": 2, "far": 4}, 2, pp=2) == {"far": 4}


def test_cards_that_suffice_only_with_a_stage_across_hosts_are_refused_with_a_layout_that_fits():
    with pytest.raises(ConfigError, match=r"\(3 on a, 1 on b\) hold 1 of the 2 stages.*size 1 --pipeline-\S+ 4"):
        spread({"a": 3, "b": 1}, 2, pp=2)
    with pytest.raises(ConfigError, match="Use --tensor-parallel-size 2 --pipeline-parallel-size 4"):
        spread({"a": 4, "b": 2, "c": 2}, 4, pp=2)
    assert spread({"a": 4, "b": 2, "c": 2}, 2, pp=4) == {"a": 4, "b": 2, "c": 2}


def test_too_few_cards_for_a_pipeline_names_the_flags_that_were_raised():
    with pytest.raises(ConfigError, match=r"5 Intel cards are needed.*Lower --pipeline-parallel-size, or"):
        spread({"only": 4}, 1, pp=5)
    with pytest.raises(ConfigError, match="Lower --tensor-parallel-size or --pipeline-parallel-size, or"):
        spread({"only": 4}, 2, pp=3)


def test_a_stage_on_cpus_stays_on_one_host():
    def nodes(*num_cpus):
        return "".join(each.node for each in place_on_cpus(list(map(cpu_host, "ab", num_cpus)), sized(2, pp=2)))

    assert (nodes(3, 3), nodes(3, 1), nodes(2, 4)) == ("aabb", "aaaa", "bbbb")


@pytest.mark.parametrize(
    ("models", "settings", "expected"),
    [
        ("767", sized(3), [0, 1, 2]),
        ("767", sized(1, pp=3), [2, 1, 0]),
        ("6666", sized(2, pp=2), [2, 3, 0, 1]),
        ("7676", sized(2, pp=2), [1, 3, 0, 2]),
        ("7666", sized(2, pp=2), [1, 2, 0, 3]),
        ("76", sized(2, pp=2, ranks_per_device=2), [1, 1, 0, 0]),
    ],
)
def test_the_first_card_runs_the_first_stage_and_a_stage_has_one_model_of_card_if_it_can(models, settings, expected):
    ids = {"7": 0xE223, "6": 0xE211}
    gpus = tuple(
        IntelGpu(str(at), ids[each], "xe", "", True, True, True, True, 1, 0, 0) for at, each in enumerate(models)
    )
    cards = tuple(Card(index, "xpu", gpu.pci_address) for index, gpu in enumerate(gpus))
    host = Host("a", "a", "python", ((0,),), 1, cards, gpus=gpus)
    assert [card.index for card in cards_by_rank(host, cards, len(expected), settings)] == expected
