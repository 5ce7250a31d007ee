"""The families of models, each as its settings and the graph that they give."""
