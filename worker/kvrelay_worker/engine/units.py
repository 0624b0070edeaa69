"""The former name of Packer."""

from kvrelay_worker.engine.packer import Packer

Units = Packer
