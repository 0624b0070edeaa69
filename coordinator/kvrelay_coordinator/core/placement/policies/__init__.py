"""The policies, by the name that `--route` gives them. A new one is a file here and an entry below."""

from kvrelay_coordinator.core.placement.policies.auto import Auto
from kvrelay_coordinator.core.placement.policies.local import Local
from kvrelay_coordinator.core.placement.policies.remote import Remote
from kvrelay_coordinator.core.placement.policy import Policy

POLICIES: dict[str, type[Policy]] = {"auto": Auto, "remote": Remote, "local": Local}
