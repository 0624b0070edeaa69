"""Runs a load on simulated machines: under the coordinator's real queue and planner, or as llama-servers."""

from kvrelay_cli.simulation.cluster import Cluster
from kvrelay_cli.simulation.machines import Machine, report_of
from kvrelay_cli.simulation.peer import LlamaServers
from kvrelay_cli.simulation.traffic import closed_loop, run

__all__ = ["Cluster", "LlamaServers", "Machine", "closed_loop", "report_of", "run"]
