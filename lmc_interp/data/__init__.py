"""Knowledge graphs, their vocabulary and the queries asked of them."""
