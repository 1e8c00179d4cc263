"""Tables, paired tests, charts and viewer data of scored entries, with or without a site."""
