"""From run folders to tables, plots and a page. Nothing here imports torch."""
