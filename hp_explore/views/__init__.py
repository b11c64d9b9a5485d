"""Pictures: plain-data view models, SVG, HTML and plotly figures. They read, and decide nothing."""
