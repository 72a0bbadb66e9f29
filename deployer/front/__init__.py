"""One port in front of the several servers of one candidate: replicas, or a prefill and decode split."""

RELAY_KEY = "TRIMTAB_RELAY_KEY"
