services:
  mixserve:
    build: .
    image: mixserve
    ports:
      # Set MIXSERVE_API_KEY before you publish this beyond the host.
      - "127.0.0.1:8000:8000"
    environment:
      - MIXSERVE_MODEL=mixer-imagenet
      - MIXSERVE_DEVICE=cuda
      - MIXSERVE_API_KEY
      - HF_TOKEN
    volumes:
      - models:/cache
    read_only: true
    tmpfs:
      - /tmp
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 60s
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  models:
