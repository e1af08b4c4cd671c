-- Reply: the stream's last id or '', and how many ids the hash `links` had then
local events, links = unpack(KEYS)
local last = redis.call('XREVRANGE', events, '+', '-', 'COUNT', 1)[1]
return {last and last[1] or '', redis.call('HLEN', links)}
