"""Search over a corpus: its queries and judgements, exact search, BM25 and the mining of negatives."""
