"""Labeled synthetic drawings."""

from reptile.data.sources.synthetic import draw_scribble


def make_drawings(labels, drawing_indices):
    """Return images and labels. Each class is from its own alphabet, so they are dissimilar."""
    pairs = [(label, index) for label in labels for index in drawing_indices]
    return [draw_scribble(label, 0, index) for label, index in pairs], [pair[0] for pair in pairs]


def make_similar_drawings(labels, drawing_indices):
    """Return images and labels. All classes are from one alphabet, so they are confusable."""
    pairs = [(label, index) for label in labels for index in drawing_indices]
    return [draw_scribble(0, label, index) for label, index in pairs], [pair[0] for pair in pairs]


def make_video_frames(images, max_degrees):
    """Return each image, and two near-duplicates of it."""
    angles = (0, max_degrees, -max_degrees)
    return [image.rotate(angle, fillcolor=255) for angle in angles for image in images]


def write_class_directories(root, class_paths, drawing_index):
    """Write one drawing for each class. Paths that end alike get the same character."""
    for class_path in class_paths:
        (root / class_path).mkdir(parents=True)
        character = sum(class_path.encode()[-4:]) % 20
        draw_scribble(0, character, drawing_index).save(root / class_path / "1.png")
    return root


def write_ambiguous_manifest(root):
    """Write a manifest with two path columns and two label columns, and return its path."""
    lines = ["front,back,shape,author"]
    for index in range(8):
        draw_scribble(index % 2, 0, index).save(root / f"front{index}.png")
        draw_scribble(9, 0, index).save(root / f"back{index}.png")
        lines.append(f"front{index}.png,back{index}.png,shape{index % 2},author{index // 4}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv"
