"""Pictures of graphs: DOT, SVG, and a page that works offline. None needs Graphviz.

`scene` makes nested boxes, `outline` adds the groups of the page's overview, and `grid` gives each
box a row and a column in its group. That holds whatever is folded, so `geometry` and the page's
script only have to add up widths and heights, and keep the edges apart.
"""
