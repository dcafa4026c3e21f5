"""Images with their objects, from COCO and YOLO files."""
