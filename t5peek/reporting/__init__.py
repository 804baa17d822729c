"""Result files: the HTML report, table files, plot style and heatmaps."""
