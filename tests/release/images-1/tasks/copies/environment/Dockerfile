FROM scratch
COPY greeting /app/greeting
ENV TONE=warm
WORKDIR /app
