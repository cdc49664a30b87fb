"""FP16 and INT8: the precision plan, how it is made, its lowerings, and how they are measured."""
