"""The two papers' models as Flax modules, and their regularisers."""
