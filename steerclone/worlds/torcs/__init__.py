"""TORCS, an independent racing simulator, as an environment that runs in lockstep with the policy."""
