FROM scratch
COPY missing /missing
