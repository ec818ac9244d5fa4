"""Checks of the host. Drivers are loaded only in subprocesses, and neither Ray nor torch is imported."""

import os
from collections.abc import Mapping

from xpuray.doctor.builds import judge_builds
from xpuray.doctor.facts import Facts
from xpuray.doctor.finding import Finding
from xpuray.doctor.gathering import gather, read_packages, read_shared_memory
from xpuray.doctor.hardware import judge_cards, judge_exchange, judge_shared_memory
from xpuray.doctor.level_zero import judge_level_zero
from xpuray.doctor.variables import judge_variables
from xpuray_worker.config import DeviceKind

__all__ = ["Finding", "examine", "fatal_findings", "findings_after_crash", "judge"]


def examine(environ: Mapping[str, str] = os.environ) -> list[Finding]:
    """Returns within 20 s, whatever the driver does."""
    return judge(gather(environ))


def judge(facts: Facts) -> list[Finding]:
    return [
        *judge_cards(facts),
        *judge_level_zero(facts),
        *judge_builds(facts.packages, has_card=facts.has_card),
        *judge_variables(facts),
        *judge_exchange(facts),
        judge_shared_memory(facts.shared_memory),
    ]


def fatal_findings() -> list[str]:
    """What would stop a rank on an Intel card of this host, each with its fix."""
    return [str(finding) for finding in examine() if finding.level == "fatal" and "xpu" in finding.devices]


def findings_after_crash(device: DeviceKind) -> list[str]:
    """Whatever is not ok and bears on this kind of device, each with its fix, the fatal ones first."""
    if device == "xpu":
        findings = examine()
    else:
        findings = [*judge_builds(read_packages(), has_card=False), judge_shared_memory(read_shared_memory(os.environ))]
    findings.sort(key=lambda finding: finding.level != "fatal")
    return [str(finding) for finding in findings if finding.level != "ok" and device in finding.devices]
