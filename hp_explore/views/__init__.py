"""Pictures of layouts, programs and costs, as SVG, HTML and plotly figures. They hold no state."""
