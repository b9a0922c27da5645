"""The tuned path: compiled element-wise passes around convs whose strategy is chosen by measurement."""
