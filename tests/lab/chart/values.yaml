agentImage: lab.test/agent:1
redisImage: lab.test/services:1
redisHost: redis.cache
