from dataclasses import replace

from xpuray.cluster.environment import environments_for, rank_environment
from xpuray.hardware.cards import Card
from xpuray.hardware.host import Host
from xpuray.supervision.observations import RankPlacement


def host(name="here", num_cores=8, cpu_quota=16):
    return Host(name, name, "python", tuple((core, core + num_cores) for core in range(num_cores)), cpu_quota)


def on_cards(*indices, kind="xpu", name="here"):
    return [RankPlacement(host(name), Card(index, kind, "")) for index in indices]


def environments(placements, operator=None, **options):
    return [rank_environment(placements, rank, operator or {}, **options) for rank in range(len(placements))]


def values(ranks, name):
    return [rank.variables.get(name) for rank in ranks]


def test_each_rank_gets_its_own_card_in_place_of_the_operators_mask():
    ranks = environments(on_cards(2, 3), {"ZE_AFFINITY_MASK": "2,3"})
    assert values(ranks, "ZE_AFFINITY_MASK") == ["2", "3"]
    assert [rank.device_index for rank in ranks] == [0, 0]


def test_nvidia_ranks_count_cards_as_nvidia_smi_does():
    ranks = environments(on_cards(1, 1, kind="cuda"))
    assert values(ranks, "CUDA_VISIBLE_DEVICES") == ["1", "1"]
    assert values(ranks, "CUDA_DEVICE_ORDER") == ["PCI_BUS_ID"] * 2
    assert values(ranks, "ZE_AFFINITY_MASK") == [None, None]


def test_under_group_visibility_a_rank_sees_the_groups_cards_on_its_host_and_knows_its_own():
    ranks = environments(on_cards(3, 1) + on_cards(0, name="there"), sees_group=True)
    assert values(ranks, "ZE_AFFINITY_MASK") == ["1,3", "1,3", "0"]
    assert [rank.device_index for rank in ranks] == [1, 0, 0]


def test_rank_variables_count_within_the_group_and_within_the_host():
    ranks = environments(on_cards(0, 1) + on_cards(0, name="there"))
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    assert ["".join(rank.variables[name] for name in names) for rank in ranks] == ["0302", "1312", "2301"]
    assert values(ranks, "GLOO_SOCKET_IFNAME") == [None] * 3


def test_the_operators_driver_and_hub_variables_pass_and_the_selector_does_not():
    passed = dict.fromkeys(
        [
            "CCL_ZE_IPC_EXCHANGE",
            "ZE_FLAT_DEVICE_HIERARCHY",
            "ZES_ENABLE_SYSMAN",
            "UR_L0_USE_IMMEDIATE_COMMANDLISTS",
            "HF_TOKEN",
            "SYCL_CACHE_PERSISTENT",
            "PYTORCH_ALLOC_CONF",
            "NEOReadDebugKeys",
            "EnableDeferBacking",
            "OMP_NUM_THREADS",
        ],
        "given",
    )
    (rank,) = environments(on_cards(0), passed | {"ONEAPI_DEVICE_SELECTOR": "level_zero:1", "AWS_SECRET": "x"})
    assert passed.items() <= rank.variables.items()
    assert not {"ONEAPI_DEVICE_SELECTOR", "AWS_SECRET"} & rank.variables.keys()
    assert rank.removed == ("ONEAPI_DEVICE_SELECTOR",)


def test_cpu_ranks_get_equal_shares_of_whole_cores():
    ranks = environments([RankPlacement(host())] * 3)
    assert [rank.cpus for rank in ranks] == [(0, 8, 1, 9), (2, 10, 3, 11), (4, 12, 5, 13)]
    assert values(ranks, "OMP_NUM_THREADS") == ["2"] * 3


def test_a_containers_quota_limits_the_threads():
    assert values(environments([RankPlacement(host(num_cores=64, cpu_quota=4))] * 2), "OMP_NUM_THREADS") == ["2", "2"]


def test_ranks_that_outnumber_the_cores_get_one_thread_and_no_pinning():
    ranks = environments([RankPlacement(host(num_cores=2))] * 3)
    assert [(rank.cpus, rank.variables["OMP_NUM_THREADS"]) for rank in ranks] == [((), "1")] * 3


def test_expandable_segments_are_kept_from_a_group_of_intel_cards_alone():
    operator = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,expandable_segments: True"}
    for rank in environments(on_cards(0, 1), operator):
        assert rank.variables["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64,expandable_segments:False"
        assert "PYTORCH_ALLOC_CONF" in rank.removed and "PYTORCH_CUDA_ALLOC_CONF" not in rank.removed
    for placements in (on_cards(0), on_cards(0, 1, kind="cuda")):
        assert all(operator.items() <= rank.variables.items() for rank in environments(placements, operator))


def staged(placements, *stages):
    return [replace(each, stage=stage) for each, stage in zip(placements, stages, strict=True)]


def test_a_collective_library_is_told_only_of_its_own_stage():
    ranks = environments(staged(on_cards(2, 3, 0, 1), 1, 1, 0, 0), sees_group=True)
    assert values(ranks, "LOCAL_RANK") == ["0", "1", "0", "1"]
    assert values(ranks, "LOCAL_WORLD_SIZE") == ["2"] * 4
    assert values(ranks, "ZE_AFFINITY_MASK") == ["2,3", "2,3", "0,1", "0,1"]
    assert [rank.device_index for rank in ranks] == [0, 1, 0, 1]


def test_all_stages_on_a_host_share_out_its_cores():
    ranks = environments(staged([RankPlacement(host(num_cores=4))] * 4, 1, 1, 0, 0))
    assert [rank.cpus for rank in ranks] == [(0, 4), (1, 5), (2, 6), (3, 7)]
    assert values(ranks, "OMP_NUM_THREADS") == ["1"] * 4


def test_stages_of_one_rank_keep_expandable_segments_as_they_open_no_oneccl():
    ranks = environments(staged(on_cards(1, 0), 1, 0), {"PYTORCH_ALLOC_CONF": "expandable_segments:True"})
    assert values(ranks, "PYTORCH_ALLOC_CONF") == ["expandable_segments:True"] * 2


def test_beside_other_models_cpu_ranks_are_not_pinned_and_do_not_spin():
    placements = [RankPlacement(host())] * 2
    ranks = environments_for(placements, {}, sees_group=False, shares_cpus=True)
    assert [rank.cpus for rank in ranks] == [(), ()]
    assert (values(ranks, "OMP_WAIT_POLICY"), values(ranks, "OMP_NUM_THREADS")) == (["PASSIVE"] * 2, ["4"] * 2)
    assert values(environments_for(placements, {}, sees_group=False), "OMP_WAIT_POLICY") == [None] * 2
