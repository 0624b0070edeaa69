"""The parts of a Sampler: a row's candidates, the filters and penalties that narrow them, and the draw."""
