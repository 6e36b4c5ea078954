"""Pictures of graphs: DOT, SVG, and a page that works offline. None needs Graphviz.

`scene` makes nested boxes, and `grid` gives each a row and a column in its group. That holds
whatever is folded, so `geometry` and the page's script only have to add up widths and heights.
"""
