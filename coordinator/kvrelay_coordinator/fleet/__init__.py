"""The connections to workers: who is a member, who answers, and who can reach whom."""
